#include "core/cache/kv_pool.h"

#include <algorithm>

namespace pf {
namespace {

// The number that the next item would get. It stays listed as unused until the item has memory.
template <class Item>
int next_number(std::vector<Item>& items, std::vector<int>& unused) {
  if (unused.empty()) {
    unused.push_back(checked_size("the cache's slots", {int64_t(items.size()), kPageSlots}) /
                     kPageSlots);
    items.emplace_back();
  }
  return unused.back();
}

}  // namespace

Buffer KvPool::allocate(PoolPart part, int number, int slots) {
  Buffer memory = allocator_.take(product({slots, shape_.slot_bytes[part]}));
  if (!memory) return memory;
  std::vector<PoolBlock>& blocks = blocks_[part];
  blocks.resize(std::max<size_t>(blocks.size(), number + 1));
  blocks[number] = {(reinterpret_cast<intptr_t>(memory.get()) - kOrigin) / shape_.element_bytes,
                    slots};
  moved_ = true;
  return memory;
}

int KvPool::take_page() {
  int page = next_to_go(kSpare, kRecent);
  if (page < 0) {
    page = next_number(pages_, unused_pages_);
    pages_[page].memory[kFullPart] = allocate(kFullPart, page, kPageSlots);
    unused_pages_.pop_back();
  } else {
    leave_idle(page);
    unpublish(page);
  }
  static_cast<Page&>(pages_[page]) = {};
  pages_[page].holders = 1;
  ++held_pages_;
  return page;
}

void KvPool::hold(int page) {
  if (pages_[page].holders++ > 0) return;
  leave_idle(page);
  ++held_pages_;
}

void KvPool::release(int page) {
  Account& account = pages_[page];
  if (--account.holders > 0) return;
  --held_pages_;
  if (account.filled < kPageSlots || prefix_bytes_ == 0) unpublish(page);
  enter_idle(page);
  bound_prefixes(prefix_bytes_);
}

void KvPool::release_sliding(int page, bool passed) {
  if (--pages_[page].sliding_holders == 0 && passed) pages_[page].memory[kSlidingPart].reset();
}

void KvPool::prepare_sliding(int page) {
  if (has_sliding(page)) return;
  pages_[page].memory[kSlidingPart] = allocate(kSlidingPart, page, kPageSlots);
}

int KvPool::take_memory(int slots) {
  const int block = next_number(memories_, unused_memories_);
  memories_[block] = allocate(kMemoryPart, block, slots);
  unused_memories_.pop_back();
  return block;
}

void KvPool::release_memory(int block) {
  memories_[block].reset();
  unused_memories_.push_back(block);
}

KvPool::Key KvPool::key_of(Prefix before, const int32_t* tokens) {
  Key key{before, {}};
  std::copy_n(tokens, kPageSlots, key.second.begin());
  return key;
}

// Pages with equal tokens get one prefix, so what follows either is found while either remains.
Prefix KvPool::publish(int page, Prefix before, const int32_t* tokens) {
  Prefix prefix = before;
  if (find(prefix, tokens) < 0) prefix = ++prefixes_;
  pages_[page].entry = index_.emplace(key_of(before, tokens), page);
  return pages_[page].prefix = prefix;
}

int KvPool::find(Prefix& prefix, const int32_t* tokens) const {
  const auto [first, end] = index_.equal_range(key_of(prefix, tokens));
  if (first == end) return -1;
  const int page = std::prev(end)->second;
  prefix = pages_[page].prefix;
  return page;
}

void KvPool::unpublish(int page) {
  if (std::exchange(pages_[page].prefix, 0) > 0) index_.erase(pages_[page].entry);
}

// A hash replaces the one in its place. A wrong answer only changes which pages are kept.
bool KvPool::has_seen(uint64_t hash) {
  seen_.resize(1 << 14);
  const uint32_t check = hash >> 32;
  return std::exchange(seen_[hash % seen_.size()], check) == check;
}

void KvPool::promise(int page, int slots) {
  promised_.push_back(page);
  pages_[page].promised = std::max(pages_[page].promised, slots);
}

void KvPool::settle(bool kept) {
  for (int number : promised_) {
    Page& page = pages_[number];
    page.filled = page.promised = kept ? page.promised : page.filled;
  }
  promised_.clear();
}

int64_t KvPool::bytes_of(int page) const {
  const int64_t sliding = pages_[page].memory[kSlidingPart] ? shape_.slot_bytes[kSlidingPart] : 0;
  return kPageSlots * (shape_.slot_bytes[kFullPart] + sliding);
}

// A page that nobody can find is the first to be reused.
void KvPool::enter_idle(int page) {
  Account& account = pages_[page];
  if (account.prefix == 0) account.worth = kSpare;
  std::list<int>& list = idle_[account.worth];
  account.idle_entry = list.insert(account.prefix > 0 ? list.end() : list.begin(), page);
  idle_bytes_[account.worth] += bytes_of(page);
}

void KvPool::leave_idle(int page) {
  const Account& account = pages_[page];
  idle_[account.worth].erase(account.idle_entry);
  idle_bytes_[account.worth] -= bytes_of(page);
}

int KvPool::next_to_go(int first_worth, int last_worth) const {
  for (int worth = first_worth; worth <= last_worth; ++worth) {
    if (!idle_[worth].empty()) return idle_[worth].front();
  }
  return -1;
}

void KvPool::bound_prefixes(int64_t bytes) {
  prefix_bytes_ = bytes;
  while (idle_bytes_[kRecent] + idle_bytes_[kLasting] > bytes) {
    const int page = next_to_go(kRecent, kLasting);
    leave_idle(page);
    unpublish(page);
    enter_idle(page);
  }
}

void KvPool::trim(int64_t spare_bytes) {
  while (idle_bytes_[kSpare] > spare_bytes) free_idle_page();
}

bool KvPool::free_idle_page() {
  const int page = next_to_go(kSpare, kLasting);
  if (page < 0) return false;
  leave_idle(page);
  unpublish(page);
  pages_[page] = {};
  unused_pages_.push_back(page);
  return true;
}

}  // namespace pf
