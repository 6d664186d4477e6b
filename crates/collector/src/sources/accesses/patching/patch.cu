// Runs before each global memory instruction of a patched kernel. `slot.rs` lays out its memory.
//
// Sorted edges cut the address space into spans. The first access to a span, as a read or as a
// write, claims the next place in a list on the host. An instruction nearly always stays in one
// span, so each SM remembers which, and the usual access costs three cached loads.
//
// With COUNTING, a claim also comes with a page of bins that count the bytes in each part.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 HINT_SMS = 128, HINT_INSTRUCTIONS = 512, HINTS = HINT_SMS * HINT_INSTRUCTIONS * 2;
constexpr u32 CLAIMING = 1, FIRST_CLAIM = 2;
constexpr u32 READS = 1, WRITES = 2, PREFETCHES = 8;
constexpr u64 UNOBSERVED = 1;

struct Bin {
  u64 traffic_bytes;
  // Offsets in the bin. The first is inverted, so that both grow from zero.
  u32 not_first, end;
};

// The hints lie just before it, and the edges just after.
struct Launch {
  u32 *claims, *touched;
  Bin *pages;
  u32 edge_count, page_count, every_block, claimed;
  // Read as the lower edge for an empty hint, so no address passes.
  u64 above_all;
};

#ifdef __CUDA_ARCH__
#define HELPER static __device__ __forceinline__
#define APART static __device__ __noinline__
#define PATCH extern "C" __device__ __noinline__ __attribute__((used)) int

HELPER u32 sm() {
  u32 id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

HELPER int lane() {
  int id;
  asm("mov.u32 %0, %%laneid;" : "=r"(id));
  return id;
}
#endif

HELPER bool leads(u32 lanes) { return lane() == __ffs(lanes) - 1; }

HELPER const u64 *edges_of(const Launch *launch) { return (const u64 *)(launch + 1); }

// The place of the first edge above the address. The first edge is 0, and the last is above all.
HELPER u32 search(const Launch *launch, u64 address) {
  u32 low = 1, high = launch->edge_count - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (edges_of(launch)[middle] > address) high = middle;
    else low = middle + 1;
  }
  return low;
}

HELPER void claim(Launch *launch, u32 key) {
  u32 *mine = launch->claims + key;
  if (leads(__match_any_sync(__activemask(), key)) && *(volatile u32 *)mine == 0 &&
      atomicCAS(mine, 0, CLAIMING) == 0) {
    const u32 place = atomicAdd(&launch->claimed, 1);
    launch->touched[place] = key;
    atomicExch(mine, FIRST_CLAIM + place);
  }
}

HELPER bool is_counted(const Launch *launch) {
  if (!COUNTING) return false;
  const u32 every = launch->every_block;
  if (every <= 1) return every;
  return (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) % every == 0;
}

#if COUNTING
constexpr u32 BINS = 1024, LEAST_BIN_SHIFT = 4, MOST_BIN_SHIFT = 31;

// Lanes that hit one bin add to it once.
HELPER void add(Bin *bin, u32 first, u32 end) {
  const u32 bytes = end - first;
  const u32 lanes = __match_any_sync(__activemask(), (u64)bin ^ ((u64)bytes << 44));
  const bool lowest = leads(lanes), highest = lane() == 31 - __clz(lanes);
  if (lowest) atomicAdd(&bin->traffic_bytes, (u64)bytes * __popc(lanes));
  // Addresses mostly rise with the lane. Only lanes outside the two at the ends have more to say.
  const u32 lowest_first = __shfl_sync(lanes, first, __ffs(lanes) - 1);
  const u32 highest_end = __shfl_sync(lanes, end, 31 - __clz(lanes));
  if ((lowest || first < lowest_first) && ~first > bin->not_first) atomicMax(&bin->not_first, ~first);
  if ((highest || end > highest_end) && end > bin->end) atomicMax(&bin->end, end);
}

HELPER void count(Launch *launch, u32 key, u64 span_bytes, u64 first, u64 end) {
  if (!is_counted(launch)) return;
  const u32 shift = 64 - __clzll(((span_bytes - 1) / BINS) | ((1 << LEAST_BIN_SHIFT) - 1));
  // Whoever won the claim is about to publish it, and waits for nobody.
  u32 claim = launch->claims[key];
  while (claim < FIRST_CLAIM) claim = *(volatile u32 *)(launch->claims + key);
  if (claim - FIRST_CLAIM >= launch->page_count || shift > MOST_BIN_SHIFT) return;
  Bin *page = launch->pages + (u64)(claim - FIRST_CLAIM) * BINS;
  for (u64 bin = first >> shift; first < end; bin++) {
    const u64 base = bin << shift, next = base + (1ull << shift), stop = end < next ? end : next;
    add(page + bin, first - base, stop - base);
    first = stop;
  }
}
#endif

// Where this SM keeps the upper edge of the span that this instruction last touched.
HELPER u32 *hint_of(Launch *launch, u64 pc, u32 written) {
  const u32 instruction = (u32)pc / 16 % HINT_INSTRUCTIONS;
  return (u32 *)launch - HINTS + ((sm() % HINT_SMS * HINT_INSTRUCTIONS + instruction) * 2 + written);
}

HELPER bool is_below(const Launch *launch, u32 upper, u64 address) {
  const u64 *edge = edges_of(launch) + upper;
  return address >= edge[-1] && address < edge[0];
}

// It is a function of its own, so that the usual access need not save the registers that it takes.
APART int note(Launch *launch, u64 pc, u64 start, u32 bytes, u32 flags) {
#pragma unroll 1
  for (u32 left = flags & PREFETCHES ? 0 : flags & (READS | WRITES); left; left &= left - 1) {
    const u32 written = !(left & READS);
    u32 *hint = hint_of(launch, pc, written);
    // A bulk copy may run through several spans.
    for (u64 address = start, end = start + bytes; address < end;) {
      u32 upper = *hint;
      if (!is_below(launch, upper, address)) {
        upper = search(launch, address);
        claim(launch, upper * 2 + written);
        *hint = upper;
      }
      const u64 *edge = edges_of(launch) + upper, stop = end < edge[0] ? end : edge[0];
#if COUNTING
      count(launch, upper * 2 + written, edge[0] - edge[-1], address - edge[-1], stop - edge[-1]);
#endif
      address = stop;
    }
  }
  return 0;
}

HELPER bool is_observed(const Launch *launch) { return (u64)launch > UNOBSERVED; }

// For one thread's access, which lies in one span.
HELPER int touch(Launch *launch, u64 pc, u64 address, u32 bytes, u32 flags) {
  if (!is_observed(launch)) return 0;
  if (!is_counted(launch) && (flags == READS || flags == WRITES) &&
      is_below(launch, *hint_of(launch, pc, flags == WRITES), address))
    return 0;
  return note(launch, pc, address, bytes, flags);
}

HELPER int touch_bulk(Launch *launch, u64 pc, u64 address, u32 sixteens, u32 flags) {
  return is_observed(launch) ? note(launch, pc, address, (sixteens & 0xffff) * 16, flags) : 0;
}

PATCH gpuscope_access(Launch *launch, u64 pc, u64 address, u32 bytes, u32 flags, const void *) {
  return touch(launch, pc, address, bytes, flags);
}

PATCH gpuscope_async_copy(Launch *launch, u64 pc, u64 source, u32, u32 bytes) {
  return source ? touch(launch, pc, source, bytes, READS) : 0;
}

PATCH gpuscope_bulk_load(Launch *launch, u64 pc, u64 source, u32, u32, u32 sixteens, u32) {
  return touch_bulk(launch, pc, source, sixteens, READS);
}

PATCH gpuscope_bulk_store(Launch *launch, u64 pc, u64 target, u32, u32 sixteens) {
  return touch_bulk(launch, pc, target, sixteens, WRITES);
}

PATCH gpuscope_bulk_reduce(Launch *launch, u64 pc, u64 target, u32, u32 sixteens) {
  return touch_bulk(launch, pc, target, sixteens, READS | WRITES);
}
