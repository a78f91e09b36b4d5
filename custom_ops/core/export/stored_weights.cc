#include "core/export/stored_weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <future>
#include <utility>

#include "core/base/basics.h"
#include "core/base/checksum.h"

namespace pf {
namespace {

// Before each tensor's values Paddle writes four words of zeros, which are two versions and a count
// of offset tables, and then a protobuf message with its size. The `tensor` record repeats that.
struct Header {
  uint32_t zeros[4], message_size;
  char message[256];
};

constexpr int64_t kPiece = 1 << 20;

// Reading from the page cache is only four times as slow as a checksum, so another thread takes
// that. It first checks the other files.
class CheckedReader {
 public:
  CheckedReader(const Folder& folder, InputFile& file)
      : file_(file), crc_(std::async([this, &folder] { return follow(folder); })) {}
  ~CheckedReader() { close(); }

  // The memory must outlive this object.
  void read(void* into, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kPiece) {
      char* piece = static_cast<char*>(into) + at;
      const int64_t size = std::min(bytes - at, kPiece);
      file_.read(piece, size);
      const std::lock_guard lock(mutex_);
      pieces_.emplace_back(piece, size);
      // Waking the other thread takes time, so that waits for as much as it can still catch up on.
      unannounced_ += size;
      if (unannounced_ >= std::max(kPiece, file_.left() / 4))
        unannounced_ = 0, changed_.notify_one();
    }
  }

  uint32_t finish() {
    close();
    return crc_.get();
  }

 private:
  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    changed_.notify_one();
  }

  uint32_t follow(const Folder& folder) {
    folder.check_all_but_weights();
    for (uint32_t crc = 0;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return is_closed_ || !pieces_.empty(); });
      if (pieces_.empty()) return crc;
      const auto pieces = std::exchange(pieces_, {});
      lock.unlock();
      for (std::string_view piece : pieces) crc = crc32c(crc, piece.data(), piece.size());
    }
  }

  InputFile& file_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string_view> pieces_;
  int64_t unannounced_ = 0;
  bool is_closed_ = false;
  std::future<uint32_t> crc_;  // It comes last, so its thread has ended before the others go.
};

}  // namespace

StoredWeights::StoredWeights(const Folder& folder, std::vector<Tensor>& tensors) {
  const auto file = folder.open(kWeightsFile);
  int64_t values = 0;
  for (const Tensor& tensor : tensors) {
    require(byte_count(tensor) <= file->size() - values, folder.path_of(kModelFile),
            " lists more values than ", kWeightsFile, " has");
    values += byte_count(tensor);
  }
  const size_t size = values + kCacheLine * (tensors.size() + 1);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    fail(PF_OUT_OF_MEMORY, "there is no memory for ", size / 1000000, " MB of weights");
  mapping_.reset(start, [size](void* mapping) { munmap(mapping, size); });
  // A step reads all the weights, and would miss the TLB on every small page.
  madvise(start, size, MADV_HUGEPAGE);

  std::vector<Header> headers(tensors.size());
  CheckedReader reader(folder, *file);
  char* next = static_cast<char*>(start);
  for (size_t i = 0; i < tensors.size(); ++i) {
    Header& header = headers[i];
    reader.read(&header, offsetof(Header, message));
    if (header.message_size > sizeof header.message) file->fail_damaged("a tensor has no header");
    reader.read(header.message, header.message_size);
    reader.read(tensors[i].data = next, byte_count(tensors[i]));
    next += round_up(byte_count(tensors[i]), kCacheLine);
  }
  file->require_whole(folder.checksum(kWeightsFile), reader.finish());
}

}  // namespace pf
