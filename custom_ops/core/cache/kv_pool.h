// The memory of a running batch's keys and values: pages of token slots, and a block for each
// source. The pool only keeps accounts, and never reads or writes that memory.
#pragma once

#include <array>
#include <list>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "core/base/allocator.h"
#include "core/kernels/attention.h"

namespace pf {

// A page has a part for the layers that see all keys, and one for those with a sliding window,
// which is freed sooner. A source's keys and values for cross-attention lie in one block.
enum PoolPart { kFullPart, kSlidingPart, kMemoryPart, kPoolParts };

struct PoolShape {
  std::array<int64_t, kPoolParts> slot_bytes{};
  int element_bytes = 4;
  int window = 0;  // The widest of the sliding layers'.
};

// A number for a run of whole pages' tokens from a sequence's start. 0 stands for the empty run.
using Prefix = int64_t;

// What becomes of a published page while nobody holds it. The pool reuses the first two kinds, in
// this order, before it takes more memory, so they cost a caller who repeats nothing no memory.
enum Worth { kSpare, kRecent, kLasting, kWorths };

class KvPool {
 public:
  // PoolBlock::offset counts from this address.
  static constexpr intptr_t kOrigin = kCacheLine;

  struct Page {
    int filled = 0;    // So many of a prompt's slots hold their keys,
    int promised = 0;  // and so many will once the pass in progress has ended.
    Worth worth = kSpare;
    uint32_t marks = 0;  // One bit for each slot, for its holder's use.
  };

  KvPool(Allocator& allocator, const PoolShape& shape) : allocator_(allocator), shape_(shape) {}

  const PoolShape& shape() const { return shape_; }
  const std::vector<PoolBlock>& blocks(int part) const { return blocks_[part]; }
  // Whether `blocks` has changed since this was last asked.
  bool has_moved() { return std::exchange(moved_, false); }

  Page& operator[](int page) { return pages_[page]; }
  int take_page();  // The caller holds it.
  void hold(int page);
  void release(int page);

  // The sliding part has holders of its own, and no memory until a token is to be written. It is
  // freed when its last holder has `passed` it.
  void hold_sliding(int page) { ++pages_[page].sliding_holders; }
  void release_sliding(int page, bool passed);
  void prepare_sliding(int page);
  bool has_sliding(int page) const { return !shape_.window || pages_[page].memory[kSlidingPart]; }

  int take_memory(int slots);
  void release_memory(int block);

  // Lets `find` give the page for its kPageSlots tokens after `before`. Returns the longer prefix.
  Prefix publish(int page, Prefix before, const int32_t* tokens);
  // Returns the latest such page and lengthens the prefix, or returns -1.
  int find(Prefix& prefix, const int32_t* tokens) const;

  // Promises are made while a pass is listed, and then all kept or all taken back.
  void promise(int page, int slots);
  void settle(bool kept);

  // Notes a hash of some tokens. Returns whether it was noted lately, which may outlast their
  // pages.
  bool has_seen(uint64_t hash);

  // Idle pages are those that nobody holds. The recent and the lasting ones stay within `bytes`.
  void bound_prefixes(int64_t bytes);
  int64_t idle_bytes() const {
    return std::accumulate(idle_bytes_, idle_bytes_ + kWorths, int64_t{});
  }
  void trim(int64_t spare_bytes);  // Frees spare pages, down to so many bytes.
  bool free_idle_page();           // Returns false if there is none.

  int held_pages() const { return held_pages_; }
  int held_memories() const { return memories_.size() - unused_memories_.size(); }

 private:
  using Key = std::pair<Prefix, std::array<int32_t, kPageSlots>>;
  using Index = std::multimap<Key, int>;

  struct Account : Page {
    Buffer memory[2];
    int holders = 0, sliding_holders = 0;
    Prefix prefix = 0;  // Above 0 if it is published.
    Index::iterator entry;
    std::list<int>::iterator idle_entry;
  };

  static Key key_of(Prefix before, const int32_t* tokens);
  Buffer allocate(PoolPart part, int number, int slots);
  int64_t bytes_of(int page) const;
  int next_to_go(int first_worth, int last_worth) const;
  void enter_idle(int page);
  void leave_idle(int page);
  void unpublish(int page);

  Allocator& allocator_;
  const PoolShape shape_;
  std::vector<Account> pages_;
  std::vector<Buffer> memories_;
  std::vector<int> unused_pages_, unused_memories_;  // Numbers that have no memory.
  std::vector<PoolBlock> blocks_[kPoolParts];
  bool moved_ = true;
  int held_pages_ = 0;

  Index index_;
  Prefix prefixes_ = 0;
  std::vector<int> promised_;
  std::vector<uint32_t> seen_;
  std::list<int> idle_[kWorths];  // The next to go is the first.
  int64_t idle_bytes_[kWorths] = {}, prefix_bytes_ = 0;
};

}  // namespace pf
