// Generates from an exported folder, without Python or Paddle.
//
//   decode FOLDER [--stream] [OPTION=VALUE ...]
//
// Each line of standard input is a row of ids, and each line of output the ids of that row's best
// hypothesis. A blank line stays blank. So does one that fails, whose error goes to standard error,
// and the exit status is then 1. With --stream, ids are written as they are made.
#include <algorithm>
#include <charconv>
#include <condition_variable>
#include <cstdio>
#include <iostream>
#include <memory>
#include <mutex>
#include <queue>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "paddle_fast_model.h"

namespace {

// Lines that have been read ahead share the model's steps. More are faster, and take more memory.
constexpr size_t kLinesAhead = 8;

struct Line {
  std::unique_ptr<pf_request, decltype(&pf_request_free)> request{nullptr, pf_request_free};
  std::string error{};
  bool is_end = false;
};

// Hands lines from the thread that reads to the one that writes, so that each is answered without
// waiting for the next.
class Lines {
 public:
  void push(Line line) {
    std::unique_lock lock(mutex_);
    lines_.push(std::move(line));
    changed_.notify_all();
    changed_.wait(lock, [&] { return lines_.size() < kLinesAhead - 1; });
  }

  Line pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !lines_.empty(); });
    Line line = std::move(lines_.front());
    lines_.pop();
    changed_.notify_all();
    return line;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::queue<Line> lines_;
};

bool line_has_ids = false;

void write_id(int32_t id) {
  std::printf(line_has_ids ? " %d" : "%d", id);
  line_has_ids = true;
}

int write_token(void*, int32_t id, float) {
  write_id(id);
  return std::fflush(stdout);
}

Line submit(pf_model* model, const std::string& text, const std::string& options, bool streams) {
  Line line;
  std::vector<int32_t> ids;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const char* end = word.data() + word.size();
    const auto parsed = std::from_chars(word.data(), end, ids.emplace_back());
    if (parsed.ec == std::errc() && parsed.ptr == end) continue;
    line.error = "'" + word.substr(0, 40) + "' is not an id; a line holds integers and spaces";
    return line;
  }
  if (ids.empty()) return line;
  pf_request* request;
  pf_status status;
  // Under a low PADDLE_FAST_MAX_REQUESTS, the lines before this one must finish first.
  while ((status = pf_model_submit(model, ids.data(), ids.size(), options.c_str(),
                                   streams ? write_token : nullptr, nullptr, &request)) ==
         PF_BUSY) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (status != PF_OK) line.error = pf_last_error();
  line.request.reset(request);
  return line;
}

void write_ids(Line& line, bool streams) {
  const pf_hypothesis* best;
  if (pf_request_wait(line.request.get(), &best, nullptr) != PF_OK) {
    line.error = pf_last_error();
  } else if (!streams) {
    for (int i = 0; i < best->length; ++i) write_id(best->ids[i]);
  }
}

int fail(const std::string& message) {
  std::fprintf(stderr, "decode: %s\n", message.c_str());
  return 1;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 2 || arguments[1][0] == '-')
    return fail("usage: decode FOLDER [--stream] [OPTION=VALUE ...] < ROWS_OF_IDS");
  if (pf_api_version() < PF_API_VERSION) return fail("the library is older than its header");
  bool streams = false;
  std::string model_options, options;
  for (const std::string& word : std::vector<std::string>(arguments + 2, arguments + count)) {
    const std::string key = word.substr(0, word.find('='));
    if (word == "--stream") {
      streams = true;
    } else {
      (key == "threads" || key == "draft" ? model_options : options) += " " + word;
    }
  }
  pf_model* model;
  if (pf_model_open(arguments[1], model_options.c_str(), &model) != PF_OK)
    return fail(pf_last_error());

  Lines lines;
  std::cin.tie(nullptr);
  std::thread reader([&] {
    for (std::string text; std::getline(std::cin, text);) {
      if (text.rfind("\xEF\xBB\xBF", 0) == 0) text.erase(0, 3);  // A byte order mark.
      // A carriage return ends a line too, with or without a line feed after it.
      for (size_t start = 0; start == 0 || start < text.size();) {
        const size_t end = std::min(text.find('\r', start), text.size());
        lines.push(submit(model, text.substr(start, end - start), options, streams));
        start = end + 1;
      }
    }
    Line end;
    end.is_end = true;
    lines.push(std::move(end));
  });

  int status = 0;
  for (long number = 1;; ++number) {
    Line line = lines.pop();
    if (line.is_end) break;
    line_has_ids = false;
    if (line.request) write_ids(line, streams);
    if (std::puts("") < 0 || std::fflush(stdout) != 0) {
      std::perror("decode: cannot write the output");
      std::_Exit(1);  // The reader may be waiting for input.
    }
    if (!line.error.empty()) status = fail("line " + std::to_string(number) + ": " + line.error);
  }
  reader.join();
  pf_model_close(model);
  return std::ferror(stdin) || std::cin.bad() ? fail("cannot read the input") : status;
}
