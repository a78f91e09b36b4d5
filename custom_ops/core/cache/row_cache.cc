#include "core/cache/row_cache.h"

#include <algorithm>

#include "core/base/random.h"

namespace pf {

// The last pages go first, so that a prefix is forgotten from its end.
RowCache::~RowCache() {
  for (auto held = held_.rbegin(); held != held_.rend(); ++held) {
    if (held->slides) pool_.release_sliding(held->page, false);
    pool_.release(held->page);
  }
  if (memory_ >= 0) pool_.release_memory(memory_);
}

void RowCache::add(int page) {
  const int last = (static_cast<int>(held_.size()) + 1) * kPageSlots - 1;
  held_.push_back({.page = page, .last = last, .slides = true});
  pool_.hold_sliding(page);
}

void RowCache::prepare(Held& held) {
  if (!std::exchange(held.slides, true)) pool_.hold_sliding(held.page);
  pool_.prepare_sliding(held.page);
}

// Holds the pool's pages for the start of the tokens, and returns how many they are.
int RowCache::share(const std::vector<int32_t>& tokens) {
  std::vector<int> found;
  Prefix prefix = 0;
  for (int at = 0, page; at + kPageSlots <= to_read_; at += kPageSlots) {
    if ((page = pool_.find(prefix, &tokens[at])) < 0) break;
    found.push_back(page);
  }
  // The tokens that are yet to be read must find the keys of their windows.
  const auto unfilled = std::find_if(found.begin(), found.end(),
                                     [&](int page) { return pool_[page].filled < kPageSlots; });
  const int seen =
      std::min<int>(ceil_div(pool_.shape().window, kPageSlots), unfilled - found.begin());
  const auto is_lost = [&](int page) { return pool_[page].filled > 0 && !pool_.has_sliding(page); };
  if (std::any_of(unfilled - seen, found.end(), is_lost)) return 0;
  for (int page : found) {
    pool_.hold(page);
    add(page);
  }
  prefix_ = prefix;
  return found.size();
}

void RowCache::start(const std::vector<int32_t>& tokens, bool shares, Worth worth, bool promotes) {
  to_read_ = tokens.size() - 1;
  first_own_ = to_read_ - to_read_ % kPageSlots;
  shares_ = shares;
  if (shares) published_ = share(tokens);
  for (int i = 0; promotes && i < published_; ++i) pool_[held_[i].page].worth = kLasting;
  while (held_.size() * kPageSlots < tokens.size()) add(pool_.take_page());
  for (; shares && published_ * kPageSlots < first_own_; ++published_) {
    const int page = held_[published_].page;
    prefix_ = pool_.publish(page, prefix_, &tokens[published_ * kPageSlots]);
    pool_[page].worth = worth;
  }
  uint64_t hash = 0;
  for (int t = 0; shares && promotes && worth == kRecent && t < first_own_; ++t) {
    hash = random_word(hash, tokens[t]);
    const bool ends_page = (t + 1) % kPageSlots == 0;
    if (ends_page && pool_.has_seen(hash)) pool_[held_[t / kPageSlots].page].worth = kLasting;
  }
}

int RowCache::first_unread() {
  const auto skip = [&](int position, int KvPool::Page::* count) {
    while (position < to_read_) {
      const int page = position / kPageSlots;
      const int end = page * kPageSlots + pool_[held_[page].page].*count;
      if (end <= position) break;
      position = std::min(end, to_read_);
    }
    return position;
  };
  read_ = skip(read_, &KvPool::Page::filled);
  // A pass that is given up is read again, so only what is filled may be left behind.
  if (read_ < to_read_) slide_to(read_);
  return skip(read_, &KvPool::Page::promised);
}

void RowCache::promise(int from, int to) {
  for (int page = from / kPageSlots; page * kPageSlots < to; ++page) {
    prepare(held_[page]);
    pool_.promise(held_[page].page, std::min(to - page * kPageSlots, kPageSlots));
  }
}

int RowCache::extend(int from, int to) {
  const size_t pages = ceil_div(to, kPageSlots);
  while (held_.size() < pages) add(pool_.take_page());
  for (size_t page = from / kPageSlots; page < pages; ++page) prepare(held_[page]);
  return pages * kPageSlots;
}

void RowCache::publish(const std::vector<int32_t>& tokens, int cached, Worth worth) {
  for (; shares_ && (published_ + 1) * kPageSlots <= cached; ++published_) {
    const int page = held_[published_].page;
    prefix_ = pool_.publish(page, prefix_, &tokens[published_ * kPageSlots]);
    pool_[page] = {.filled = kPageSlots, .promised = kPageSlots, .worth = worth};
  }
}

// Beam search abandons most of the slots that it writes, so it seldom needs another page.
std::vector<int32_t> RowCache::recycle(const std::vector<int32_t>& needed, int count, int last) {
  const size_t first = first_own_ / kPageSlots;
  for (size_t i = first; i < held_.size(); ++i) pool_[held_[i].page].marks = 0;
  for (uint32_t slot : needed) pool_[slot / kPageSlots].marks |= 1u << slot % kPageSlots;
  std::vector<int32_t> slots;
  slots.reserve(count);
  for (size_t i = first; static_cast<int>(slots.size()) < count; ++i) {
    if (i == held_.size()) {
      add(pool_.take_page());
      held_[i].last = last;
    }
    Held& held = held_[i];
    uint32_t free = ~pool_[held.page].marks & ((1u << kPageSlots) - 1);
    if (free == 0) continue;
    prepare(held);
    held.last = std::max(held.last, last);
    for (; free != 0 && static_cast<int>(slots.size()) < count; free &= free - 1) {
      slots.push_back(held.page * kPageSlots + __builtin_ctz(free));
    }
  }
  return slots;
}

void RowCache::slide_to(int position) {
  const int window = pool_.shape().window;
  if (window == 0 || !slides_) return;
  for (Held& held : held_) {
    if (held.slides && held.last <= position - window) {
      held.slides = false;
      pool_.release_sliding(held.page, true);
    }
  }
}

}  // namespace pf
