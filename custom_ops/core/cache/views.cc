#include "core/cache/views.h"

namespace pf {
namespace {

// Axes: t position, b batch, h head, d element of the head, w = h * d, and d split as c * x.
enum class Layout { kTbw, kBtw, kBhtd, kBhctx };

struct PlaneView {
  Plane plane;
  int dtype, capacity;
};

PlaneView view_plane(Record& record, TensorList& inputs, const std::string& key, int batch,
                     int heads, int d) {
  const Tensor& whole = record.tensor(key, inputs);
  const auto layout = record.choice<Layout>(key + ".layout", {"tbw", "btw", "bhtd", "bhctx"});
  const std::string name = "the cache of " + key;
  require_float(name, whole);

  // Leading axes stack the caches of several layers.
  const int rank = layout == Layout::kBhctx ? 5 : layout == Layout::kBhtd ? 4 : 3;
  require(whole.rank >= rank, name, " is ", whole, "; it must have at least ", rank, " axes");
  Tensor one = whole, leading = whole;
  one.rank = rank;
  leading.rank = whole.rank - rank;
  for (int axis = 0; axis < rank; ++axis) one.shape[axis] = whole.shape[leading.rank + axis];
  const int index = record.integer(key + ".plane", 0, kMaxSize, 0);
  require(index < element_count(leading), name, " is ", whole,
          "; its leading axes must hold at least ", index + 1, " caches");
  void* data = static_cast<char*>(whole.data) + index * byte_count(one);

  const int64_t width = int64_t{heads} * d;
  Plane plane{.data = data, .chunk = d};
  int time_axis = 0;
  if (layout == Layout::kTbw) {
    require_shape(name, one, {kAny, batch, width});
    plane.strides = {.sequence = width, .head = d, .position = batch * width};
  } else if (layout == Layout::kBtw) {
    time_axis = 1;
    require_shape(name, one, {batch, kAny, width});
    plane.strides = {.sequence = product({one.shape[1], width}), .head = d, .position = width};
  } else {
    time_axis = rank - 2;
    const int64_t x = one.shape[rank - 1], head = product({one.shape[time_axis], d});
    if (layout == Layout::kBhtd) {
      require_shape(name, one, {batch, heads, kAny, d});
    } else {
      require(x > 0 && d % x == 0, name, " is ", whole,
              "; its last axis must divide the head size ", d);
      require_shape(name, one, {batch, heads, d / x, kAny, x});
      plane.chunk = static_cast<int>(x);
      plane.chunk_stride = one.shape[time_axis] * x;
    }
    plane.strides = {.sequence = product({heads, head}), .head = head, .position = x};
  }
  return {
      .plane = plane, .dtype = one.dtype, .capacity = checked_size(name, {one.shape[time_axis]})};
}

}  // namespace

Mask view_mask(Backend& backend, std::string_view name, const Tensor* tensor, int batch, int heads,
               int queries, int keys) {
  if (!tensor) return {};
  const int sizes[] = {keys, queries, heads, batch};
  int64_t strides[4] = {}, stride = 1;
  for (int i = 0; i < tensor->rank; ++i) {
    const int64_t size = tensor->shape[tensor->rank - 1 - i];
    require(i < 4 && (size == 1 || size == sizes[i]), name, " is ", *tensor,
            "; it must broadcast to [", batch, ", ", heads, ", ", queries, ", ", keys, "]");
    strides[i] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return {.data = backend.as_float32(name, *tensor),
          .queries = queries,
          .batch_stride = strides[3],
          .head_stride = strides[2],
          .query_stride = strides[1],
          .key_stride = strides[0]};
}

CacheView view_cache(Record& record, TensorList& inputs, int batch, int heads, int head_size) {
  const PlaneView keys = view_plane(record, inputs, "keys", batch, heads, head_size);
  const PlaneView values = view_plane(record, inputs, "values", batch, heads, head_size);
  require(keys.dtype == values.dtype, "cached keys and values must have the same dtype");
  require(keys.capacity == values.capacity, "the cache holds ", keys.capacity, " keys but ",
          values.capacity, " values; they must be equal");
  const KeyValues cache{.keys = keys.plane,
                        .values = values.plane,
                        .dtype = keys.dtype,
                        .heads = heads,
                        .head_size = head_size};
  return {.cache = cache, .capacity = keys.capacity};
}

Caches view_caches(std::vector<Record>& records, TensorList& inputs,
                   const std::vector<const Attention*>& attentions, int batch) {
  const size_t given = records.size() - 1;
  require(given == attentions.size() || given == 0, "the request has ", given,
          " caches; the stack needs one for each of its ", attentions.size(), " attentions");
  Caches caches;
  for (size_t i = 0; i < given; ++i) {
    const Attention& a = *attentions[i];
    const CacheView view = view_cache(records[1 + i], inputs, batch, a.cache_heads, a.head_size);
    std::optional<int>& capacity = a.cross ? caches.memory_capacity : caches.self_capacity;
    require(capacity.value_or(view.capacity) == view.capacity, "one layer's cache has ",
            capacity.value_or(0), " positions and another's ", view.capacity,
            "; they must be equal");
    capacity = view.capacity;
    caches.list.push_back(view.cache);
  }
  return caches;
}

TokenGrid::TokenGrid(int batch, int width, int first_position) {
  for (int b = 0; b < batch; ++b) {
    for (int t = 0; t < width; ++t) {
      row.push_back(b);
      position.push_back(first_position + t);
    }
  }
}

void require_lengths(const std::string& noun, const Tensor& lengths, int batch) {
  const std::string name = "the " + noun + "s";
  if (!has_shape(lengths, {batch, 1})) require_shape(name, lengths, {batch});
  require_integer(name, lengths);
}

std::vector<int32_t> read_lengths(Backend& backend, const std::string& noun, const Tensor* lengths,
                                  int batch, int width) {
  std::vector<int64_t> values(batch, width);
  if (lengths) {
    require_lengths(noun, *lengths, batch);
    values = backend.download_integers(noun, *lengths);
  }
  for (int b = 0; b < batch; ++b) {
    require(values[b] >= 1 && values[b] <= width, "the ", noun, " of row ", b, " is ", values[b],
            "; it must be from 1 to the ", width, " positions that there are");
  }
  return {values.begin(), values.end()};
}

void require_token(int64_t id, int vocabulary, const char* what, int row, int column) {
  require(id >= 0 && id < vocabulary, what, " id ", id, " at row ", row, ", column ", column,
          " is outside the vocabulary; ids go from 0 to ", vocabulary - 1);
}

}  // namespace pf
