#include "core/kernels/transfers.h"

#include <utility>

namespace pf {
namespace {

constexpr size_t kMostCopies = 2048, kMostWords = 32 << 10;
constexpr size_t kListBytes = kMostCopies * sizeof(CopyAll::Copy);

}  // namespace

Transfers::Transfers(Backend& backend)
    : backend_(backend),
      staging_(backend.buffer<char>(backend.is_host() ? 0 : kListBytes + 4 * kMostWords)) {}

void Transfers::stage(void* to, const void* from, int64_t bytes, bool uploads) {
  const size_t count = bytes / 4;
  if (uploads != uploads_ || copies_.size() == kMostCopies || words_.size() + count > kMostWords) {
    flush();
  }
  uploads_ = uploads;
  if (count > kMostWords) {
    return uploads ? backend_.copy_to_device(to, from, bytes)
                   : backend_.copy_to_host(to, from, bytes);
  }
  const size_t first = words_.size();
  int32_t* staged = reinterpret_cast<int32_t*>(staging_.get() + kListBytes) + first;
  words_.resize(first + count);
  if (uploads) {
    std::memcpy(&words_[first], from, bytes);
    copies_.push_back({static_cast<int32_t*>(to), staged, static_cast<int>(count)});
  } else {
    destinations_.push_back(to);
    copies_.push_back({staged, static_cast<const int32_t*>(from), static_cast<int>(count)});
  }
}

void Transfers::flush() {
  if (copies_.empty()) return;
  // The lists are taken first, so that a failure leaves no address for a later flush.
  const auto copies = std::exchange(copies_, {});
  const auto destinations = std::exchange(destinations_, {});
  auto words = std::exchange(words_, {});
  auto* list = reinterpret_cast<CopyAll::Copy*>(staging_.get());
  auto* staged = reinterpret_cast<int32_t*>(staging_.get() + kListBytes);
  backend_.upload(list, copies);
  if (uploads_) backend_.upload(staged, words);
  backend_.copy_all({.copies = list, .count = static_cast<int>(copies.size())});
  if (uploads_) return;
  backend_.copy_to_host(words.data(), staged, 4 * words.size());
  for (size_t i = 0; i < copies.size(); ++i) {
    std::memcpy(destinations[i], &words[copies[i].to - staged], 4 * copies[i].words);
  }
}

}  // namespace pf
