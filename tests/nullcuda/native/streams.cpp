// Streams, events, and the host's waits for them. See streams.h.
#include "streams.h"

#include <unistd.h>

#include <atomic>
#include <cstdint>

#include "trace.h"

using namespace null;

namespace {

struct Stream {
  int number;
  bool is_stalled;
};

struct Event {
  long record;  // each record has a new number, because torch reuses its events
  bool is_stalled;
};

Stream default_stream{DEFAULT_STREAM, false};
std::atomic<int> next_stream{1};
std::atomic<long> next_record{1};
std::atomic<bool> stalls_have_ended{false};
thread_local int kind_of_a_query = -1;

// CUDA's handles for its default streams are small integers.
Stream& of(cudaStream_t stream) { return uintptr_t(stream) < 16 ? default_stream : *(Stream*)stream; }

Event& of(cudaEvent_t event) { return *(Event*)event; }

void block_if(bool is_stalled) {
  while (is_stalled && !stalls_have_ended) usleep(1000);
}

}  // namespace

int null::number_of(cudaStream_t stream) { return of(stream).number; }

void null::stall(cudaStream_t stream) { of(stream).is_stalled = true; }

void null::end_stalls() { stalls_have_ended = true; }

extern "C" {

// Log this thread's queries of events as `kind`, or stop logging them if it is negative.
// A query succeeds at once here, so only its caller knows whether it would have waited on a GPU.
void null_queries_block(int kind) { kind_of_a_query = kind; }

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = (cudaStream_t) new Stream{next_stream++, false};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  of(stream).is_stalled |= of(event).is_stalled;
  note(WAIT, number_of(stream), of(event).record);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  block_if(of(stream).is_stalled);
  note(SYNC_STREAM, number_of(stream));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  note(SYNC_DEVICE, DEFAULT_STREAM);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = (cudaEvent_t) new Event{0, false};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  of(event) = {next_record++, of(stream).is_stalled};
  note(RECORD, number_of(stream), of(event).record);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (kind_of_a_query >= 0) note(kind_of_a_query, DEFAULT_STREAM, of(event).record);
  return of(event).is_stalled && !stalls_have_ended ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  block_if(of(event).is_stalled);
  note(SYNC_EVENT, DEFAULT_STREAM, of(event).record);
  return cudaSuccess;
}

}  // extern "C"
