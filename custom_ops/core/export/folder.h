// The data files of an exported folder, and their checksums. docs/formats.md describes them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace pf {

constexpr char kWeightsFile[] = "model.pdiparams";
constexpr char kModelFile[] = "paddle_fast.model";

struct Checksum {
  int64_t bytes;
  uint32_t crc;
};

// Reads a file from its start to its end. Every failure names it.
class InputFile {
 public:
  explicit InputFile(std::string path);
  InputFile(const InputFile&) = delete;
  ~InputFile();

  int64_t size() const { return size_; }
  int64_t left() const { return size_ - position_; }
  void read(void* into, int64_t bytes);
  std::string read_all();
  void require_size(const Checksum& due) const;
  // `crc` is that of all that has been read.
  void require_whole(const Checksum& due, uint32_t crc) const;
  [[noreturn]] void fail_damaged(const std::string& sign) const;

 private:
  const std::string path_;
  int descriptor_;
  int64_t size_ = 0, position_ = 0;
};

class Folder {
 public:
  // Reads the list of checksums, whose last line is its own.
  explicit Folder(std::string path);

  std::string path_of(std::string_view name) const;
  bool lists(std::string_view name) const { return checksums_.count(name); }
  const Checksum& checksum(std::string_view name) const;
  // Opens a listed file, and checks its size.
  std::unique_ptr<InputFile> open(std::string_view name) const;
  // The text as it was written, also if an editor or Git has given it other line ends.
  std::string read_text(std::string_view name) const;
  void check(std::string_view name) const;
  // No reader needs every file, so one that is absent is left to those that need it.
  void check_all_but_weights() const;

 private:
  const std::string path_;
  std::map<std::string, Checksum, std::less<>> checksums_;
};

}  // namespace pf
