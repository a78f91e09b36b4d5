// Reads the weights that one record of a description names, and checks their shapes.
#pragma once

#include "core/model/model.h"

namespace pf {

class WeightReader {
 public:
  WeightReader(Record& record, TensorList& tensors, Backend& backend, bool byte_inputs = false)
      : record_(record), tensors_(tensors), backend_(backend), byte_inputs_(byte_inputs) {}

  Projection projection(const std::string& key, int in, int out);
  Projection first_expert(const std::string& key, int in, int out, int count);
  Norm optional_norm(const std::string& key, int width);
  DistanceBias optional_distance_bias(int heads);
  Embedding embedding(int width, const Split& split = {});
  Activation activation();
  float soft_cap();
  const float* optional_rotary(int head_size);

 private:
  std::string name(const std::string& key) const;
  Matrix matrix(const std::string& key, int in, int out);
  const float* optional_vector(const std::string& key, int size);

  Record& record_;
  TensorList& tensors_;
  Backend& backend_;
  const bool byte_inputs_;
};

}  // namespace pf
