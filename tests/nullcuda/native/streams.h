// What the other parts of the runtime need to know of streams.
//
// All work finishes as soon as it is launched, unless its stream has stalled. A stall spreads as waiting does: to the
// events that are recorded on the stream afterwards, and to the streams that wait for those.
#pragma once

#include <cuda_runtime_api.h>

namespace null {

// Return the stream's number in the trace.
int number_of(cudaStream_t stream);

// Keep the stream's later work from finishing.
void stall(cudaStream_t stream);

// Let all stalled work finish, now and for the rest of the process.
void end_stalls();

}  // namespace null
