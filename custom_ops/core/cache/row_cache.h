// What one row holds of a pool: its pages, and the block of its source.
#pragma once

#include "core/cache/kv_pool.h"

namespace pf {

// Page i holds the positions from i * kPageSlots on, as far as the tokens given to `start`, and
// with one beam throughout. Several beams share the slots after those, in any order.
class RowCache {
 public:
  // Unless it `slides`, the row keeps the keys that have left its window too.
  explicit RowCache(KvPool& pool, bool slides = true) : pool_(pool), slides_(slides) {}
  RowCache(const RowCache&) = delete;
  ~RowCache();

  // Takes pages for the tokens. The last one is left to a step, and the others are to be read. If
  // the row `shares`, whole pages of those are found in the pool or published there, even before
  // they are filled: whichever holder comes first reads their tokens. With `promotes`, a page that
  // is found becomes lasting, and so does a recent one whose tokens have been seen before.
  void start(const std::vector<int32_t>& tokens, bool shares, Worth worth, bool promotes);
  int take_memory(int slots) { return memory_ = pool_.take_memory(slots); }

  int slot_of(int position) const {
    return held_[position / kPageSlots].page * kPageSlots + position % kPageSlots;
  }

  int to_read() const { return to_read_; }
  // The first token that no pass has read or promised to read, or else the last token.
  int first_unread();
  void promise(int from, int to);

  // Makes room for the positions [from, to) of a lone beam, and returns the room that there is.
  int extend(int from, int to);
  // Publishes the pages that lie within the first `cached` of a lone beam's tokens.
  void publish(const std::vector<int32_t>& tokens, int cached, Worth worth);

  // For several beams: every slot from this position on is the row's own, and may be recycled.
  int first_own() const { return first_own_; }
  // Returns `count` slots that are not among `needed`, for positions up to `last`.
  std::vector<int32_t> recycle(const std::vector<int32_t>& needed, int count, int last);

  // Gives up the sliding layers' keys that no token from this position on can see.
  void slide_to(int position);

 private:
  struct Held {
    int page;
    int last;     // The latest position that it has held.
    bool slides;  // The row holds its sliding part too.
  };

  void add(int page);
  void prepare(Held& held);
  int share(const std::vector<int32_t>& tokens);

  KvPool& pool_;
  const bool slides_;
  std::vector<Held> held_;
  int memory_ = -1;
  int to_read_ = 0, read_ = 0, first_own_ = 0;
  bool shares_ = false;
  int published_ = 0;  // So many pages make up `prefix_`.
  Prefix prefix_ = 0;
};

}  // namespace pf
