// What the other parts of the runtime need to know of the devices.
#pragma once

#include <cstddef>
#include <cstdlib>

namespace null {

constexpr int CARD_GIB = 79;  // what an H100 of 80 GB reports
constexpr size_t CARD_BYTES = size_t(CARD_GIB) << 30;

// Return the calling thread's current device. As in CUDA, every thread starts on device 0.
int current_device();

// Make the device's context, unless it has one.
void make_context(int device);

// Read a number from the environment. It is read at each use, so that a forked process may set its own.
inline int setting(const char* variable, int otherwise) {
  const char* value = getenv(variable);
  return value ? atoi(value) : otherwise;
}

}  // namespace null
