/* Reports the blocks of a memory pool to gpuscope. For C99 and C++, with nothing to link but
 * libdl where glibc is older than 2.34.
 *
 *     gpuscope_pool_alloc("arena", device, block, block_size, requested_size, stream);
 *     gpuscope_pool_free("arena", device, block);
 *
 * The calls are safe on any thread, and do nothing unless gpuscope is recording. `pool` names the
 * layer in the trace. Report a free before another thread can be given the block: under the pool's
 * own lock is simplest.
 *
 * Define GPUSCOPE_DISABLE to compile the calls away.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef GPUSCOPE_H
#define GPUSCOPE_H

#include <stddef.h>
#include <stdint.h>

#if defined(__linux__) && !defined(GPUSCOPE_DISABLE)

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Not part of the interface. */
static inline void gpuscope_pool_send_(int action, const char *pool, int device,
                                       const void *address, size_t size, size_t requested,
                                       const void *stream) {
  typedef void (*entry_type)(int, const char *, int, uint64_t, uint64_t, uint64_t, uint64_t);
  static entry_type found;
  entry_type entry = __atomic_load_n(&found, __ATOMIC_ACQUIRE);
  if (!entry) {
    /* A recording can start at any time, so a miss is not remembered. Nothing is loaded here. */
    const char *path = getenv("GPUSCOPE_COLLECTOR");
    void *library = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *symbol = library ? dlsym(library, "gpuscope_pool_event_v1") : NULL;
    if (!symbol) return;
    memcpy(&entry, &symbol, sizeof entry);
    __atomic_store_n(&found, entry, __ATOMIC_RELEASE);
  }
  entry(action, pool, device, (uintptr_t)address, size, requested, (uintptr_t)stream);
}

#else

static inline void gpuscope_pool_send_(int action, const char *pool, int device,
                                       const void *address, size_t size, size_t requested,
                                       const void *stream) {
  (void)action, (void)pool, (void)device, (void)address, (void)size, (void)requested, (void)stream;
}

#endif

/* The pool handed out `size` bytes for a request of `requested`. `stream` is a cudaStream_t. */
static inline void gpuscope_pool_alloc(const char *pool, int device, const void *address,
                                       size_t size, size_t requested, const void *stream) {
  gpuscope_pool_send_(0, pool, device, address, size, requested, stream);
}

/* The pool took a block back. */
static inline void gpuscope_pool_free(const char *pool, int device, const void *address) {
  gpuscope_pool_send_(1, pool, device, address, 0, 0, NULL);
}

/* The pool took memory from the driver. Segments are optional: if a pool reports none, its
 * segments are the driver's allocations that hold its blocks. */
static inline void gpuscope_pool_segment_alloc(const char *pool, int device, const void *address,
                                               size_t size, const void *stream) {
  gpuscope_pool_send_(2, pool, device, address, size, 0, stream);
}

/* The pool gave a segment back to the driver. */
static inline void gpuscope_pool_segment_free(const char *pool, int device, const void *address) {
  gpuscope_pool_send_(3, pool, device, address, 0, 0, NULL);
}

/* The pool could not find a block of `size` bytes. */
static inline void gpuscope_pool_oom(const char *pool, int device, size_t size,
                                     const void *stream) {
  gpuscope_pool_send_(4, pool, device, NULL, size, 0, stream);
}

#endif
