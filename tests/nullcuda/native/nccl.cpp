// NCCL, whose collectives are logged and dropped. No rank waits for another, so one process can be rank 0 of any job.
// Its types are declared here by their layout, so that the build needs no nccl.h. Every function returns 0 for success.
#include <atomic>

#include "streams.h"
#include "trace.h"

using namespace null;

namespace {

// By ncclDataType_t: int8, uint8, int32, uint32, int64, uint64, fp16, fp32, fp64, bf16, and two kinds of fp8.
constexpr int ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr int INT8 = 0;

std::atomic<long> collectives_until_a_stall{-1};

}  // namespace

struct Communicator {
  int ranks;
};

struct UniqueId {
  char bytes[128];
};

namespace {

// The sends of the group call that is open.
struct Sends {
  size_t bytes;
  Communicator* communicator;
  cudaStream_t stream;
};

thread_local Sends sends;

int collective(Kind kind, size_t elements, int type, Communicator* communicator, cudaStream_t stream) {
  if (collectives_until_a_stall >= 0 && collectives_until_a_stall-- == 0) stall(stream);
  note(kind, number_of(stream), double(elements) * ELEMENT_BYTES[type], communicator->ranks);
  return 0;
}

}  // namespace

extern "C" {

// Let this many more collectives finish, and stall the stream of the next.
void null_hang_in(long collectives) { collectives_until_a_stall = collectives; }

// torch checks this against the version that it was built for, which build.sh asks it for.
int ncclGetVersion(int* version) {
  *version = NULL_NCCL_VERSION;
  return 0;
}

const char* ncclGetErrorString(int) { return "null"; }

const char* ncclGetLastError(void*) { return ""; }

// Communicators

int ncclCommInitRank(Communicator** communicator, int ranks, UniqueId, int) {
  *communicator = new Communicator{ranks};
  return 0;
}

int ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId id, int rank, void*) {
  return ncclCommInitRank(communicator, ranks, id, rank);
}

int ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return 0;
}

int ncclCommGetAsyncError(Communicator*, int* error) {
  *error = 0;
  return 0;
}

int ncclCommAbort(Communicator*) {
  end_stalls();
  return 0;
}

// Collectives. Where NCCL is given one rank's share, the trace gets the whole buffer.

int ncclAllGather(void*, void*, size_t share, int type, Communicator* communicator, cudaStream_t stream) {
  return collective(ALL_GATHER, share * communicator->ranks, type, communicator, stream);
}

int ncclReduceScatter(void*, void*, size_t share, int type, int, Communicator* communicator, cudaStream_t stream) {
  return collective(REDUCE_SCATTER, share * communicator->ranks, type, communicator, stream);
}

int ncclAllReduce(void*, void*, size_t elements, int type, int, Communicator* communicator, cudaStream_t stream) {
  return collective(ALL_REDUCE, elements, type, communicator, stream);
}

int ncclBcast(void*, size_t elements, int type, int, Communicator* communicator, cudaStream_t stream) {
  return collective(BROADCAST, elements, type, communicator, stream);
}

int ncclBroadcast(void*, void*, size_t elements, int type, int, Communicator* communicator, cudaStream_t stream) {
  return collective(BROADCAST, elements, type, communicator, stream);
}

int ncclAlltoAll(void*, void*, size_t share, int type, Communicator* communicator, cudaStream_t stream) {
  return collective(ALL_TO_ALL, share * communicator->ranks, type, communicator, stream);
}

// torch also makes an all-to-all from a group of sends and receives, whose counts it gives in bytes.

int ncclSend(void*, size_t bytes, int, int, Communicator* communicator, cudaStream_t stream) {
  sends = {sends.bytes + bytes, communicator, stream};
  return 0;
}

int ncclGroupEnd() {
  if (sends.communicator) collective(ALL_TO_ALL, sends.bytes, INT8, sends.communicator, sends.stream);
  sends = {};
  return 0;
}

}  // extern "C"
