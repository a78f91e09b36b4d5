/* Generates from a folder that `paddle-fast export` wrote, on the CPU, without Python or Paddle.
 * Link libpaddle_fast_core.so. No function throws, prints, ends the process or installs a signal
 * handler. docs/c.md lists the options. */
#ifndef PADDLE_FAST_MODEL_H
#define PADDLE_FAST_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PF_API __attribute__((visibility("default")))

/* A later version adds functions, options and statuses, and changes none that is here. */
#define PF_API_VERSION 1

/* The library's version, which must be at least the PF_API_VERSION that a program was built with.
 */
PF_API int32_t pf_api_version(void);

typedef enum {
  PF_OK,
  PF_INVALID, /* Bad input, or a file that is missing or damaged. */
  PF_OUT_OF_MEMORY,
  PF_NOT_FINITE,
  PF_FAILED,
  PF_INTERRUPTED,
  PF_OVER_LIMIT, /* The input is valid, but beyond one of the limits in docs/limits.md. */
  PF_TIMED_OUT,
  PF_BUSY /* The model has as many requests as it takes. */
} pf_status;

/* Says why this thread's latest failed call of a function below failed. The text lasts until the
 * thread's next failure. */
PF_API const char* pf_last_error(void);

/* Compares the export's data files with their checksums. pf_model_open does so too. */
PF_API pf_status pf_folder_check(const char* folder);

/* Any number of threads may use a model, and their requests then share its steps. */
typedef struct pf_model pf_model;
typedef struct pf_request pf_request;

/* `options` is null, or text such as "threads=2". After a failure, `*model` is null. */
PF_API pf_status pf_model_open(const char* folder, const char* options, pf_model** model);

/* The model's memory is freed once its requests have been freed too. Null is ignored. */
PF_API void pf_model_close(pf_model* model);

/* Gets each new token, on the thread that waits. A result other than 0 cancels the request. It
 * must not throw, and must not wait for that request or free it. */
typedef int (*pf_token_callback)(void* context, int32_t id, float log_probability);

/* Checks and copies one source or prompt. `options` is null for the export's, or overrides them as
 * in "num_beams=4 max_new_tokens=20". The request runs while any thread waits for any request of
 * the model. `on_token` may be null; with one, the request follows a single hypothesis, and starts
 * when it is waited for, so the wait may give PF_BUSY too. After a failure, `*request` is null. */
PF_API pf_status pf_model_submit(pf_model* model, const int32_t* ids, int64_t length,
                                 const char* options, pf_token_callback on_token, void* context,
                                 pf_request** request);

typedef enum { PF_UNFINISHED, PF_FINISH_END, PF_FINISH_STOP, PF_FINISH_LENGTH } pf_finish_reason;

typedef struct {
  const int32_t* ids; /* The new tokens, with the end token if there was one. */
  const float* log_probabilities;
  int32_t length;
  float score;
  pf_finish_reason finish_reason;
} pf_hypothesis;

/* Returns once the request has ended. Its hypotheses, of a beam search best first, last until it is
 * freed. One thread at a time may wait for a request, and a second wait gives the same result. */
PF_API pf_status pf_request_wait(pf_request* request, const pf_hypothesis** hypotheses,
                                 int32_t* count);

/* Ends the request with PF_INTERRUPTED, unless it has ended. Any thread may call this, also while
 * another waits, but a signal handler may not. Null is ignored. */
PF_API void pf_request_cancel(pf_request* request);

/* Cancels the request and frees it. No other call may be using it. Null is ignored. */
PF_API void pf_request_free(pf_request* request);

#ifdef __cplusplus
}
#endif
#endif
