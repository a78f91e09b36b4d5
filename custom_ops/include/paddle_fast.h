/* The C interface of the engine, which the ops and the Python package call. It needs no Paddle,
 * throws nothing, installs no signal handler, and keeps no state between calls but sessions, the
 * table of collectives and the interrupt check. docs/formats.md lists the fields of the `model` and
 * `request` texts. A program that runs an export needs only paddle_fast_model.h. */
#ifndef PADDLE_FAST_H
#define PADDLE_FAST_H

#include "paddle_fast_model.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { PF_MAX_RANK = 8, PF_MESSAGE_SIZE = 512, PF_CPU = -1, PF_SCRATCH = -1 };

typedef enum { PF_FLOAT32, PF_FLOAT16, PF_BFLOAT16, PF_INT32, PF_INT64, PF_UINT8 } pf_dtype;

/* Dense, row-major, and on the device of the call. */
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[PF_MAX_RANK];
} pf_tensor;

typedef struct {
  const char* model;   /* The description; it names `weights` by index. */
  const char* request; /* What to do; it names `inputs` by index. */
  const pf_tensor* weights;
  const pf_tensor* inputs;
  int32_t weight_count;
  int32_t input_count;
  int32_t device; /* PF_CPU or a CUDA ordinal. */
  void* stream;   /* cudaStream_t. Outputs are ready in stream order. */
  /* Returns device memory for a tensor of the given dtype and shape, 16-byte aligned, or null.
   * `output` is the index of a result, or PF_SCRATCH for memory that the caller may reuse, in
   * stream order, once the call has returned. */
  void* (*allocate)(void* owner, int32_t output, const pf_tensor* like);
  void* owner;
  char message[PF_MESSAGE_SIZE]; /* Set when the status is not PF_OK. */
} pf_call;

/* One pass of a stack over [B, T] tokens or hidden states. Caches among the inputs are written in
 * place. Output: the new hidden states, or the logits. */
PF_API pf_status pf_forward(pf_call* call);

typedef enum {
  PF_IDS,              /* int32 [B, K, T] */
  PF_LENGTHS,          /* int32 [B, K] */
  PF_SCORES,           /* float32 [B, K] */
  PF_RUNNING,          /* int32 [B]: zeros. Stored graphs have this output and the next. */
  PF_STATE,            /* uint8 [1]: unset */
  PF_LOG_PROBABILITIES /* float32 [B, K, T] */
} pf_generate_output;

/* A whole generation. */
PF_API pf_status pf_generate(pf_call* call);

/* A model whose requests share a running batch. Any thread may call its functions at any time
 * before it is closed. In a forked child they fail, or do nothing. */
typedef struct pf_session pf_session;
typedef void (*pf_release)(void* owner, void* memory);

/* The weights, the inputs, `allocate` and `owner` must last until the session is closed. It takes
 * only PF_SCRATCH, and gives it to `release`, on one thread at a time. On the CPU both functions
 * may be null, for the C library's memory. */
PF_API pf_status pf_session_open(pf_call* call, pf_release release, pf_session** session);
PF_API void pf_session_close(pf_session* session);

/* Checks and copies the call's `request` and `inputs`, which are in host memory, and numbers the
 * request. It runs while any thread waits for any request of the session. */
PF_API pf_status pf_session_add(pf_session* session, pf_call* call, int64_t* request);

enum { PF_ANY_REQUEST = 0 };

/* Runs the batch on the call's `stream`, or sleeps while another thread does, until the request has
 * ended, or has results and `milliseconds` have passed. Sets `words` to the size of its results, or
 * returns its error. PF_ANY_REQUEST is replaced by the next request with deliver=whole to end, and
 * stays if none is left. */
PF_API pf_status pf_session_wait(pf_session* session, pf_call* call, int64_t* request,
                                 int32_t milliseconds, int64_t* words);

/* Takes the results. Each is a hypothesis or, with deliver=tokens, what one has gained: its row,
 * its pf_finish_reason, n, its float score, n ids, and n float log-probabilities. A row's
 * hypotheses come together, best first. */
PF_API pf_status pf_session_read(pf_session* session, pf_call* call, int64_t request,
                                 int32_t* words, int64_t count);

/* Ends the request with PF_INTERRUPTED, unless it has ended. Releasing also forgets it, and frees
 * what it holds; every request must be released. */
PF_API void pf_session_cancel(pf_session* session, int64_t request);
PF_API void pf_session_release(pf_session* session, int64_t request);

/* Writes "key=value ..." about what the session holds and has done into `message`, for tests. */
PF_API pf_status pf_session_describe(pf_session* session, pf_call* call);

/* Outputs: each target token's log-probability, float32 [B, K, T], and the cross-attention
 * probabilities, float32 [layers, B, K, heads, T, S], with no layer or head unless asked for. */
PF_API pf_status pf_score(pf_call* call);

/* Output: int32 [weights, 64], evenly spaced elements of each weight, as bits; or, with `whole=1`,
 * checksums that cover all its elements. */
PF_API pf_status pf_fingerprint(pf_call* call);

/* Runs the one kernel that `request` names, in place on `inputs`, so that tests can check it. */
PF_API pf_status pf_kernel(pf_call* call);

/* Returns nonzero to end the calling thread's call with PF_INTERRUPTED. The cache slots that it
 * was to write then hold no usable values. The check must be cheap: it is
 * asked between steps, between sublayers, and between blocks of a CPU kernel. */
typedef int (*pf_interrupt_check)(void);

/* Sets the check of the whole process. With null, the default, every call runs to its end. */
PF_API void pf_set_interrupt_check(pf_interrupt_check check);

/* The ranks first, first + stride, and so on. */
typedef struct {
  int32_t first, stride, size;
} pf_group;

/* Acts on the latest buffer, in stream order. Returns where the result lies, or null. */
typedef float* (*pf_collective)(pf_group group);

/* How a split model reaches the other ranks. Memory is on the device of the call. */
typedef struct {
  float* (*buffer)(int64_t count); /* Good until the next one is asked for; null on failure. */
  pf_collective sum;               /* Must give every rank the same bits. */
  pf_collective gather;            /* The group's buffers, end to end. */
  pf_collective broadcast;         /* From the group's last rank. */
  pf_collective send;              /* To the group's next rank. */
  pf_collective receive;           /* From its previous one. */
} pf_collectives;

/* Copies the table, which is the whole process's. Not during a call of a split model. */
PF_API void pf_set_collectives(const pf_collectives* table);

/* Makes `device` this thread's current one, and leaves the one that was in `device`. `request` is
 * the caller's name for that type of device; any but "gpu" is refused. Reads no other field. */
PF_API pf_status pf_swap_device(pf_call* call);

/* Continues a CRC-32C, which is 0 for no bytes. */
PF_API uint32_t pf_checksum(uint32_t crc, const void* data, int64_t bytes);

/* As pf_folder_check, but of the weights it checks only the size. Their reader takes their checksum
 * as it goes, and compares it with `weights_crc`. */
PF_API pf_status pf_folder_check_small_files(const char* folder, uint32_t* weights_crc);

/* Writes "key=value ..." about this build and machine into `message`. Reads no other field. */
PF_API pf_status pf_describe(pf_call* call);

#ifdef __cplusplus
}
#endif
#endif
