// The text format of descriptions and requests: one record per line, "kind key=value key=value".
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/base/tensor.h"

namespace pf {

// One line. It points into the parsed text, which must outlive it. A getter fails if its field is
// invalid, or is absent and has no fallback.
class Record {
 public:
  explicit Record(std::string_view line);

  std::string_view kind() const { return kind_; }
  bool has(std::string_view key) const;
  int integer(std::string_view key, int low, int high, std::optional<int> fallback = {});
  int size(std::string_view key) { return integer(key, 1, kMaxSize); }
  bool flag(std::string_view key) { return integer(key, 0, 1, 0); }
  float real(std::string_view key, std::optional<float> fallback = {});
  uint64_t unsigned_integer(std::string_view key, uint64_t high);
  std::string_view text(std::string_view key);

  // These read a comma-separated list, which is empty if the field is absent.
  std::vector<int32_t> integers(std::string_view key, int low, int high);
  std::vector<float> reals(std::string_view key);

  // `names` are in the order of the enumerators.
  template <class Enum, int kCount>
  Enum choice(std::string_view key, const std::string_view (&names)[kCount]) {
    return static_cast<Enum>(index_of(key, names, names + kCount));
  }

  // The row of `table` whose `name` the field gives.
  template <class Row, int kRows>
  const Row& row_of(std::string_view key, const Row (&table)[kRows]) {
    std::string_view names[kRows];
    for (int i = 0; i < kRows; ++i) names[i] = table[i].name;
    return table[choice<int>(key, names)];
  }

  const Tensor& tensor(std::string_view key, TensorList& list);
  const Tensor* optional_tensor(std::string_view key, TensorList& list);

  std::vector<std::string_view> unread_keys() const;
  // Fails on a field that no getter has read, since that setting would be silently ignored.
  void require_all_read() const;

 private:
  struct Field {
    std::string_view key, value;
    bool read;
  };

  template <class Integer>
  Integer parse_integer(std::string_view key, std::string_view digits, Integer low,
                        Integer high) const;
  float parse_real(std::string_view key, std::string_view text) const;
  int index_of(std::string_view key, const std::string_view* first, const std::string_view* last);

  std::string_view kind_;
  std::vector<Field> fields_;
};

// Fails if the text has no record.
std::vector<Record> parse_records(const char* text);

}  // namespace pf
