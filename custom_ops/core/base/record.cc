#include "core/base/record.h"

#include <locale.h>
#include <stdlib.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace pf {
namespace {

// Removes and returns the text up to the next separator.
std::string_view split_off(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

}  // namespace

Record::Record(std::string_view line) : kind_(split_off(line, ' ')) {
  while (!line.empty()) {
    std::string_view value = split_off(line, ' ');
    const std::string_view key = split_off(value, '=');
    require(!has(key), kind_, " gives '", key, "' twice");
    fields_.push_back({.key = key, .value = value, .read = false});
  }
}

bool Record::has(std::string_view key) const {
  return std::any_of(fields_.begin(), fields_.end(), [&](const Field& f) { return f.key == key; });
}

std::string_view Record::text(std::string_view key) {
  for (Field& field : fields_) {
    if (field.key != key) continue;
    field.read = true;
    return field.value;
  }
  fail(PF_INVALID, kind_, " lacks the field '", key, "'");
}

template <class Integer>
Integer Record::parse_integer(std::string_view key, std::string_view digits, Integer low,
                              Integer high) const {
  Integer value = 0;
  const char* last = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), last, value);
  require(parsed.ec == std::errc() && parsed.ptr == last && value >= low && value <= high, kind_,
          ": ", key, " is ", digits, "; it must be an integer from ", low, " to ", high);
  return value;
}

int Record::integer(std::string_view key, int low, int high, std::optional<int> fallback) {
  if (fallback && !has(key)) return *fallback;
  return parse_integer(key, text(key), low, high);
}

uint64_t Record::unsigned_integer(std::string_view key, uint64_t high) {
  return parse_integer<uint64_t>(key, text(key), 0, high);
}

float Record::real(std::string_view key, std::optional<float> fallback) {
  if (fallback && !has(key)) return *fallback;
  return parse_real(key, text(key));
}

std::vector<float> Record::reals(std::string_view key) {
  std::vector<float> values;
  for (std::string_view rest = has(key) ? text(key) : ""; !rest.empty();) {
    values.push_back(parse_real(key, split_off(rest, ',')));
  }
  return values;
}

float Record::parse_real(std::string_view key, std::string_view text) const {
  // The process's own locale may write decimals with a comma.
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string digits(text);
  char* end = nullptr;
  const float value = strtof_l(digits.c_str(), &end, plain);
  require(!digits.empty() && *end == '\0' && std::isfinite(value), kind_, ": ", key, " is ", digits,
          "; it must be a finite number");
  return value;
}

std::vector<int32_t> Record::integers(std::string_view key, int low, int high) {
  std::vector<int32_t> values;
  for (std::string_view rest = has(key) ? text(key) : ""; !rest.empty();) {
    values.push_back(parse_integer(key, split_off(rest, ','), low, high));
  }
  return values;
}

int Record::index_of(std::string_view key, const std::string_view* first,
                     const std::string_view* last) {
  const std::string_view value = text(key);
  const auto found = std::find(first, last, value);
  if (found != last) return static_cast<int>(found - first);
  std::string known;
  for (; first != last; ++first) known.append(" ").append(*first);
  fail(PF_INVALID, kind_, ": ", key, " is '", value, "'; it must be one of", known);
}

const Tensor& Record::tensor(std::string_view key, TensorList& list) {
  return list.take(integer(key, 0, kMaxSize));
}

const Tensor* Record::optional_tensor(std::string_view key, TensorList& list) {
  return has(key) ? &tensor(key, list) : nullptr;
}

std::vector<std::string_view> Record::unread_keys() const {
  std::vector<std::string_view> keys;
  for (const Field& field : fields_) {
    if (!field.read) keys.push_back(field.key);
  }
  return keys;
}

void Record::require_all_read() const {
  for (std::string_view key : unread_keys())
    fail(PF_INVALID, kind_, " has the unknown or unusable field '", key, "'");
}

std::vector<Record> parse_records(const char* text) {
  std::vector<Record> records;
  for (std::string_view rest = text ? text : ""; !rest.empty();) {
    records.emplace_back(split_off(rest, '\n'));
  }
  require(!records.empty(), "a description or request is empty");
  return records;
}

}  // namespace pf
