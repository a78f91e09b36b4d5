// Lays a caller's options over the searches that an export stores. Python has resolved each of
// those from the model's settings, so only the rules between the options are here.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/base/record.h"

namespace pf {

// Options, as in "num_beams=4 top_p=0.9", with any spaces. The text may be null.
class Options {
 public:
  explicit Options(const char* text);
  Options(const Options&) = delete;
  Record* operator->() { return &record_; }

 private:
  const std::string line_;
  Record record_;
};

struct ChosenSearch {
  std::string fields;  // Of a `generate` request, without its inputs.
  int draws;           // Sampling takes the row once for each hypothesis.
  int hypotheses;
  std::optional<uint64_t> seed;
};

class Searches {
 public:
  // Takes a `defaults` or a `search` record.
  void add(Record& record);
  ChosenSearch choose(const char* overrides, bool streams) const;

 private:
  using Fields = std::map<std::string, std::string>;
  enum class Method { kGreedy, kSampling, kBeams };

  const Fields& stored(Method method) const;
  void override_lengths(Options& options, Fields& fields) const;

  std::map<Method, Fields> by_method_;
  bool samples_ = false;
  int beams_ = 1, returned_ = 1;
  int positions_ = 0;   // Of a decoder-only model, if they have a limit.
  int long_limit_ = 0;  // A default max_new_tokens that is cut to the output limit of each call.
};

}  // namespace pf
