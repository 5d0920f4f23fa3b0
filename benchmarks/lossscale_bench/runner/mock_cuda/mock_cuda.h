// What the parts of the mock CUDA driver share.
#pragma once
#include <stddef.h>

// The kinds of work that are counted. The order is that of KINDS in counts.c.
typedef enum { KERNEL, LIBRARY, COLLECTIVE, H2D, D2H, D2D, PEER, MEMSET, SYNC, GRAPH, CONDITIONAL, LOOP, NKINDS } Kind;

// Only copies up to this many bytes, such as shapes, move data. Larger reads give zeros, which are valid indices.
#define MAX_MOVED_BYTES 128
#define MAX_DEVICES 16

typedef struct {
  Kind kind;
  const char *name;  // Never freed. NULL for a copy, a memset or a synchronization.
  size_t bytes;
} Work;

void count_work(Work work);   // Adds it to the totals.
void submit_work(Work work);  // The same, unless this thread is capturing a graph: then it becomes a node.
int call_stub(const char *name, int result);
void write_synthetic_value(void *host, size_t bytes, int device);
Work classify_copy(const void *to, const void *from, size_t bytes);

// Defines an entry point that always succeeds.
#define OK(signature, ...) \
  signature {              \
    __VA_ARGS__;           \
    return 0;              \
  }
