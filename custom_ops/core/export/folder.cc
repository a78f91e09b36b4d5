#include "core/export/folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <system_error>

#include "core/base/checksum.h"
#include "core/base/record.h"

namespace pf {
namespace {

constexpr char kChecksumsFile[] = "paddle_fast.checksums";
constexpr int kFormatVersion = 2;
// The list is read before anything vouches for it. A real one has about 500 bytes.
constexpr int64_t kLongestList = 1 << 16;
// A piece of this size is still in the processor's cache when its checksum is taken.
constexpr int64_t kPiece = 1 << 18;

[[noreturn]] void fail_to_read(const std::string& path, int error) {
  fail(PF_INVALID, path, " cannot be read: ", std::generic_category().message(error));
}

bool is_absent(const std::string& path) {
  return access(path.c_str(), F_OK) != 0 && errno == ENOENT;
}

// Editors and Git change these without changing what their readers find in them.
bool is_plain_text(std::string_view name) {
  const auto ends = [&](std::string_view end) { return name.ends_with(end); };
  return ends(".json") || ends("_vocab.txt") || name == kModelFile;
}

// Takes out a byte order mark, and the spaces and carriage returns at the ends of lines.
std::string without_editing(std::string_view text) {
  std::string plain;
  for (char letter : text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0)) {
    if (letter == '\n') plain.erase(plain.find_last_not_of(" \r") + 1);
    plain += letter;
  }
  return plain;
}

std::string last_line(std::string_view before) {
  char line[32];
  std::snprintf(line, sizeof line, "end crc32c=%010u\n", crc32c(0, before.data(), before.size()));
  return line;
}

}  // namespace

// Without O_NONBLOCK, a pipe in a file's place would be waited for.
InputFile::InputFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_to_read(path_, errno);
  struct stat status;
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(PF_INVALID, path_, " must be an ordinary file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(void* into, int64_t bytes) {
  for (char* next = static_cast<char*>(into); bytes > 0;) {
    const ssize_t got = ::read(descriptor_, next, bytes);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_to_read(path_, errno);
    if (got == 0) fail_damaged("it is cut short");
    next += got, position_ += got, bytes -= got;
  }
}

std::string InputFile::read_all() {
  std::string text(size_, '\0');
  read(text.data(), size_);
  return text;
}

void InputFile::require_size(const Checksum& due) const {
  if (size_ == due.bytes) return;
  fail_damaged("it has " + std::to_string(size_) + " bytes, and was written with " +
               std::to_string(due.bytes));
}

void InputFile::require_whole(const Checksum& due, uint32_t crc) const {
  if (position_ != size_) fail_damaged("it holds more than the export lists");
  if (crc != due.crc) fail_damaged("its checksum is not the one that it was written with");
}

void InputFile::fail_damaged(const std::string& sign) const {
  fail(PF_INVALID, path_, " is damaged, or was changed after the export: ", sign,
       "; copy the folder again, byte for byte and with its line ends, or export the model "
       "again");
}

Folder::Folder(std::string path) : path_(std::move(path)) {
  const std::string list = path_of(kChecksumsFile);
  if (is_absent(list)) {
    require(!is_absent(path_of("paddle_fast.json")), "'", path_,
            "' is not a folder that `paddle-fast export` wrote");
    fail(PF_INVALID, list, " is missing; copy the whole export or, if it has the format version ",
         "1, upgrade it with `paddle-fast export FOLDER FOLDER`");
  }
  InputFile file(list);
  if (file.size() > kLongestList) file.fail_damaged("it is too long");
  std::string text = without_editing(file.read_all());
  while (text.ends_with("\n\n")) text.pop_back();
  const std::string body = text.substr(0, text.rfind("end "));
  if (text != body + last_line(body)) file.fail_damaged("its last line is not its checksum");
  try {
    std::vector<Record> records = parse_records(body.c_str());
    const int version = records[0].size("version");
    require(version == kFormatVersion, "the format version is ", version,
            ", but this library reads version ", kFormatVersion, "; use the folder's own library");
    for (auto record = records.begin() + 1; record != records.end(); ++record) {
      const std::string name(record->text("name"));
      require(name.find('/') == name.npos, "the file '", name, "' is not in the folder");
      checksums_[name] = {static_cast<int64_t>(record->unsigned_integer("bytes", INT64_MAX)),
                          static_cast<uint32_t>(record->unsigned_integer("crc32c", UINT32_MAX))};
      record->require_all_read();
    }
  } catch (const Error& error) {
    fail(error.status, list, ": ", error.what());
  }
}

std::string Folder::path_of(std::string_view name) const {
  return path_ + (path_.empty() || path_.back() == '/' ? "" : "/") + std::string(name);
}

const Checksum& Folder::checksum(std::string_view name) const {
  require(lists(name), path_of(kChecksumsFile), " does not list ", name);
  return checksums_.find(name)->second;
}

std::unique_ptr<InputFile> Folder::open(std::string_view name) const {
  auto file = std::make_unique<InputFile>(path_of(name));
  file->require_size(checksum(name));
  return file;
}

// Editing only adds bytes, so no cut or altered byte can pass for it.
std::string Folder::read_text(std::string_view name) const {
  InputFile file(path_of(name));
  const Checksum& due = checksum(name);
  if (file.size() < due.bytes || file.size() / 3 > due.bytes) file.require_size(due);
  std::string text = file.read_all();
  if (file.size() > due.bytes) {
    text = without_editing(text);
    while (static_cast<int64_t>(text.size()) > due.bytes && text.back() == '\n') text.pop_back();
    if (static_cast<int64_t>(text.size()) != due.bytes) file.require_size(due);
  }
  file.require_whole(due, crc32c(0, text.data(), text.size()));
  return text;
}

void Folder::check(std::string_view name) const {
  if (is_plain_text(name)) return void(read_text(name));
  const auto file = open(name);
  std::string piece(std::min(file->size(), kPiece), '\0');
  uint32_t crc = 0;
  for (int64_t left = file->size(); left > 0; left -= kPiece) {
    file->read(piece.data(), std::min(left, kPiece));
    crc = crc32c(crc, piece.data(), std::min(left, kPiece));
  }
  file->require_whole(checksum(name), crc);
}

void Folder::check_all_but_weights() const {
  for (const auto& entry : checksums_) {
    if (entry.first != kWeightsFile && !is_absent(path_of(entry.first))) check(entry.first);
  }
}

}  // namespace pf
