// How the threads of a Session take turns to drive its batch, and hand each other the results.
#include "core/runtime/session.h"

#include <algorithm>

namespace pf {
namespace {

// A waiter that sleeps asks this often whether its call is interrupted.
constexpr std::chrono::milliseconds kPollTime{50};
// A model that is worth splitting takes about this long for a run.
constexpr int kSplitRunMs = 20;

void append_record(const Output& output, std::vector<int32_t>& words) {
  const size_t first = words.size(), length = output.ids.size();
  words.insert(words.end(), {output.row, output.reason, static_cast<int32_t>(length), 0});
  words.insert(words.end(), output.ids.begin(), output.ids.end());
  words.resize(words.size() + length);
  std::memcpy(&words[first + 3], &output.score, 4);
  if (length > 0)
    std::memcpy(&words[first + 4 + length], output.log_probabilities.data(), 4 * length);
}

std::vector<Output> read_records(const std::vector<int32_t>& words) {
  std::vector<Output> outputs;
  for (const int32_t* at = words.data(); at != words.data() + words.size(); at += 4 + 2 * at[2]) {
    const int32_t* ids = at + 4;
    const size_t length = at[2];
    Output& output = outputs.emplace_back(Output{at[0],
                                                 static_cast<pf_finish_reason>(at[1]),
                                                 0,
                                                 {ids, ids + length},
                                                 std::vector<float>(length)});
    std::memcpy(&output.score, at + 3, 4);
    if (length > 0) std::memcpy(output.log_probabilities.data(), ids + length, 4 * length);
  }
  return outputs;
}

}  // namespace

void Session::require_own() const {
  if (is_parents()) fail(PF_INTERRUPTED, "the request was made before this process was forked");
}

Session::Mailbox& Session::mailbox(int64_t request) {
  const auto found = mailboxes_.find(request);
  require(found != mailboxes_.end(), "the session has no request ", request);
  return found->second;
}

// A stream counts only while it is read, so that forgotten ones keep nobody out.
void Session::require_place(const Limit& limit) const {
  if (static_cast<int>(mailboxes_.size()) < limit.value()) return;
  const int64_t count = std::count_if(mailboxes_.begin(), mailboxes_.end(), [](const auto& each) {
    return !each.second.has_ended && !each.second.request->is_unread();
  });
  limit.check(count + 1, "the model has ", count,
              " requests that run or wait, and no room for more");
}

int64_t Session::add(const pf_call& call) {
  require_own();
  const std::shared_ptr<Request> request = read_request(call);
  const Limit limit = Limit::requests();
  const Lock lock(mutex_);
  require_place(limit);
  request->id = ++requests_;
  mailboxes_.emplace(request->id, Mailbox{request});
  arrived_.push_back(request);
  unended_ += request->delivery == Delivery::kWhole;
  if (request->delivery != Delivery::kTokens) batch_->ring(true);
  return request->id;
}

// A stream's first token is handed over at once.
bool Session::is_ready(const Waiter& waiter) const {
  if (waiter.request == PF_ANY_REQUEST) return !ended_.empty() || unended_ == 0;
  const auto found = mailboxes_.find(waiter.request);
  if (found == mailboxes_.end() || found->second.has_ended) return true;
  const Mailbox& box = found->second;
  if (box.words.empty() || box.request->delivery == Delivery::kWhole) return false;
  if (box.request->delivery == Delivery::kTokens && !box.has_delivered) return true;
  return batch_->is_split() ? statistics_.runs >= waiter.due_run : Clock::now() >= waiter.due;
}

void Session::publish() {
  for (Report& report : batch_->take_reports()) {
    const auto found = mailboxes_.find(report.request);
    if (found == mailboxes_.end()) continue;
    Mailbox& box = found->second;
    for (const Output& output : report.outputs) append_record(output, box.words);
    if (!report.is_last) continue;
    box.has_ended = true;
    box.error = std::move(report.error);
    if (box.request->delivery == Delivery::kWhole) --unended_, ended_.push_back(report.request);
  }
  statistics_ = batch_->statistics();
  for (Waiter* waiter : waiters_) {
    if (is_ready(*waiter)) waiter->woken.notify_one();
  }
}

// Does the work without the lock. In a child that a signal handler has forked meanwhile, the lock
// is never taken again, since another thread may have had it.
template <class Work>
void Session::drive(Lock& lock, Work work) {
  const auto arrived = std::exchange(arrived_, {});
  needs_sweep_ = false;
  batch_->clear_arrival();
  lock.unlock();
  std::exception_ptr failure;
  try {
    for (const auto& request : arrived) batch_->add(request);
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  require_own();
  lock.lock();
  publish();
  if (failure) std::rethrow_exception(failure);
}

void Session::stop_driving(Lock& lock) {
  while (needs_sweep_) drive(lock, [&] { batch_->sweep(); });
  is_driven_ = false;
}

void Session::serve(Lock& lock, Waiter& waiter, void* stream) {
  bool drives = false;
  const auto leave = [&] {
    if (drives) stop_driving(lock);
    waiters_.erase(std::find(waiters_.begin(), waiters_.end(), &waiter));
    const auto next = std::find_if(waiters_.begin(), waiters_.end(),
                                   [&](const Waiter* other) { return !is_ready(*other); });
    if (!is_driven_ && next != waiters_.end()) (*next)->woken.notify_one();
  };
  waiters_.push_back(&waiter);
  try {
    while (!is_ready(waiter)) {
      if (drives || !is_driven_) {
        drives = is_driven_ = true;
        drive(lock, [&] { batch_->run(stream); });
      } else if (waiter.woken.wait_for(lock, kPollTime) == std::cv_status::timeout) {
        lock.unlock();
        const bool interrupted = is_interrupted();
        require_own();
        lock.lock();
        if (interrupted) fail_interrupted();
      }
    }
  } catch (...) {
    if (lock) leave();
    throw;
  }
  leave();
}

int64_t Session::wait(int64_t& request, int milliseconds, void* stream) {
  require_own();
  Lock lock(mutex_);
  Waiter waiter{.request = request,
                .due = Clock::now() + std::chrono::milliseconds(milliseconds),
                .due_run = statistics_.runs + 1 + milliseconds / kSplitRunMs};
  if (request == PF_ANY_REQUEST) {
    serve(lock, waiter, stream);
    if (ended_.empty()) return 0;
    request = ended_.front();
    ended_.pop_front();
  } else {
    const Mailbox& own = mailbox(request);
    const std::shared_ptr<Request> awaited = own.request;
    const bool wakes = awaited->is_unread() && !own.has_ended;
    if (wakes && !own.has_delivered) require_place(Limit::requests());
    if (wakes) batch_->ring(true);
    const std::unique_ptr<Request, void (*)(Request*)> awaiting(
        awaited.get(), [](Request* r) { r->awaited = false; });
    awaited->awaited = true;
    awaited->unread_runs = 0;
    serve(lock, waiter, stream);
  }
  // What a stream has made before an error is delivered first.
  const Mailbox& box = mailbox(request);
  if (box.error && (box.words.empty() || box.request->delivery == Delivery::kWhole))
    throw *box.error;
  return box.words.size();
}

void Session::read(int64_t request, int32_t* words, int64_t count) {
  require_own();
  const Lock lock(mutex_);
  Mailbox& box = mailbox(request);
  require(count >= 0 && count <= static_cast<int64_t>(box.words.size()), "request ", request,
          " has ", box.words.size(), " words to read, not ", count);
  std::copy_n(box.words.begin(), count, words);
  box.words.erase(box.words.begin(), box.words.begin() + count);
  box.has_delivered = true;
}

std::vector<Output> Session::take(int64_t request) {
  std::vector<int32_t> words(wait(request, 0, nullptr));
  read(request, words.data(), words.size());
  return read_records(words);
}

void Session::cancel(int64_t request, bool releases) {
  if (is_parents()) return;
  Lock lock(mutex_);
  const auto found = mailboxes_.find(request);
  if (found == mailboxes_.end()) return;
  const Mailbox& box = found->second;
  box.request->cancelled = true;
  needs_sweep_ |= !box.has_ended || (releases && box.request->holds);
  if (!box.has_ended) batch_->ring(false);
  if (releases) {
    box.request->released = true;
    unended_ -= box.request->delivery == Delivery::kWhole && !box.has_ended;
    ended_.erase(std::remove(ended_.begin(), ended_.end(), request), ended_.end());
    mailboxes_.erase(found);
  }
  if (is_driven_ || !needs_sweep_) return;
  is_driven_ = true;
  stop_driving(lock);
  for (Waiter* waiter : waiters_) waiter->woken.notify_one();
}

std::string Session::describe() {
  require_own();
  const Lock lock(mutex_);
  const Statistics& s = statistics_;
  std::ostringstream text;
  text << "requests=" << mailboxes_.size() << " rows=" << s.rows << " pages=" << s.pages
       << " sources=" << s.sources << " bytes=" << s.bytes << " has_copy=" << s.has_copy
       << " runs=" << s.runs << " prompt_tokens=" << s.prompt_tokens << " most_rows=" << s.most_rows
       << " preemptions=" << s.preemptions;
  return text.str();
}

}  // namespace pf
