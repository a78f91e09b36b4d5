// Ends an op early when a Python signal handler raises, or when the process is exiting.
// engine/_interruption.py calls the two functions at the end. Until it does, as in a C++ program,
// nothing in this file runs.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "paddle_fast.h"

// Paddle may have loaded the core of an earlier export first, and that core lacks the function.
#pragma weak pf_set_interrupt_check

// Python's stable interface. The symbols are weak, so the library also loads without Python.
namespace python {
[[gnu::weak]] void* call(void* function, void* arguments, void* keywords) asm("PyObject_Call");
[[gnu::weak]] void release(void* object) asm("Py_DecRef");
[[gnu::weak]] void* thread_state() asm("PyGILState_GetThisThreadState");
[[gnu::weak]] int lock_gil() asm("PyGILState_Ensure");
[[gnu::weak]] void unlock_gil(int state) asm("PyGILState_Release");
[[gnu::weak]] int run_signal_handlers() asm("PyErr_CheckSignals");
[[gnu::weak]] void take_error(void** type, void** value, void** traceback) asm("PyErr_Fetch");
[[gnu::weak]] void set_error(void* type, void* value, void* traceback) asm("PyErr_Restore");
}  // namespace python

namespace {

struct PythonError {
  void *type = nullptr, *value = nullptr, *traceback = nullptr;

  void take() { python::take_error(&type, &value, &traceback); }
  void raise() const { python::set_error(type, value, traceback); }
};

// The coarse clock is precise to a few milliseconds, and takes a few nanoseconds to read.
int64_t now_ms() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * int64_t{1000} + time.tv_nsec / 1000000;
}

constexpr int64_t kPollMs = 50, kLongestPollMs = 500;

// One call from Python into Paddle: of an eager op, or of a graph that may hold ops.
struct WatchedCall {
  bool on_main_thread, is_graph;
  int64_t next_poll_ms = now_ms() + kPollMs;
  PythonError raised{};  // By a signal handler.

  // Only the main thread can run Python's handlers. When other threads keep it waiting for the
  // GIL it polls less often, so that the waits take about a hundredth of its time.
  void poll() {
    const int64_t started = now_ms();
    if (!on_main_thread || raised.type || started < next_poll_ms) return;
    const int gil = python::lock_gil();
    const int64_t waited = now_ms() - started;
    if (python::run_signal_handlers() != 0) raised.take();
    python::unlock_gil(gil);
    next_poll_ms = now_ms() + std::clamp(100 * waited, kPollMs, kLongestPollMs);
  }
};

thread_local WatchedCall* current_call = nullptr;
std::atomic<pthread_t> exiting_thread{0};

// Paddle's executor runs a graph's ops on threads of its own while the caller sleeps, so no Python
// handler can run. Meanwhile SIGINT sets this flag on its way to Python's own C handler.
std::atomic<bool> sigint_in_graph{false};
std::atomic<int> graphs_of_other_threads{0};
struct sigaction pythons_sigint;

void note_sigint(int number) {
  sigint_in_graph = true;
  pythons_sigint.sa_handler(number);
}

bool start_noting_sigint() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO) return false;
  if (handler == SIG_DFL || handler == SIG_IGN || handler == note_sigint) return false;
  pythons_sigint = action;
  action.sa_handler = note_sigint;
  return sigaction(SIGINT, &action, nullptr) == 0;
}

// Returns whether SIGINT came. A handler that was installed in the meantime stays.
bool stop_noting_sigint() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == note_sigint) sigaction(SIGINT, &pythons_sigint, nullptr);
  return sigint_in_graph.exchange(false);
}

int check_interrupt() {
  WatchedCall* call = current_call;
  // An op on the executor's thread is the main thread's only if no other thread runs a graph.
  if (!call) return sigint_in_graph && graphs_of_other_threads == 0 && !python::thread_state();
  const pthread_t exiting = exiting_thread;
  if (exiting && exiting != pthread_self() && !call->is_graph) return true;
  call->poll();
  return call->raised.type != nullptr;
}

}  // namespace

// Returns function(*arguments, **keywords). If a signal handler raises meanwhile, its exception
// replaces the error that Paddle makes of the interrupted op. The caller holds the GIL.
extern "C" PF_API void* pf_ops_call(void* function, void* arguments, void* keywords,
                                    int on_main_thread, int is_graph, int sigint_raises) {
  if (pf_set_interrupt_check) pf_set_interrupt_check(check_interrupt);
  WatchedCall call{on_main_thread != 0, is_graph != 0};
  WatchedCall* outer = std::exchange(current_call, &call);  // A handler may run an op itself.
  const bool noting = on_main_thread && is_graph && sigint_raises && start_noting_sigint();
  graphs_of_other_threads += is_graph && !on_main_thread;
  void* result = python::call(function, arguments, keywords);
  graphs_of_other_threads -= is_graph && !on_main_thread;
  current_call = outer;
  if (noting && stop_noting_sigint() && !call.raised.type) {
    PythonError paddles;
    paddles.take();
    if (python::run_signal_handlers() != 0) call.raised.take();
    paddles.raise();
  }
  if (!call.raised.type) return result;
  python::release(result);
  call.raised.raise();
  return nullptr;
}

// From now on, the eager ops of every other thread are interrupted.
extern "C" PF_API void pf_ops_exit() { exiting_thread = pthread_self(); }
