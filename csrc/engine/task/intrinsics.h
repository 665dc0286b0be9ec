// The keywords and built-in functions of the device's C++ dialect.
#pragma once

#include <cstdint>

#include "instructions.h"

// The host has one address space.
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __aicore_host__
#define TILEOP static
#define PTO_INST inline

#define get_imm(offset) (engine::chip_origin + (offset))

// A task's instructions run in program order here, so its pipes and caches need no upkeep.
#define set_flag(...) ((void)0)
#define wait_flag(...) ((void)0)
#define pipe_barrier(...) ((void)0)
#define dcci(...) ((void)0)
#define dsb(...) ((void)0)

// PyPTO's headers mention these, and a kernel that calls one does not compile.
#define PTO_ABSENT(name) [[gnu::error("the code engine lacks this instruction")]] void name(...);
PTO_ABSENT(set_vector_mask)
PTO_ABSENT(set_atomic_add)
PTO_ABSENT(set_atomic_f32)
PTO_ABSENT(set_atomic_f16)
PTO_ABSENT(set_atomic_bf16)
PTO_ABSENT(set_atomic_s32)
PTO_ABSENT(set_atomic_s16)
PTO_ABSENT(set_atomic_s8)

#define PTO_BURSTS(width)                                                                   \
  inline void copy_gm_to_ubuf_align_##width(void* chip, const void* device, int, int count, \
                                            uint32_t bytes, int, int, uint32_t device_gap,  \
                                            uint32_t chip_gap) {                            \
    engine::move_bursts(true, chip, device, count, bytes, chip_gap, device_gap);            \
  }                                                                                         \
  inline void copy_ubuf_to_gm_align_##width(void* device, const void* chip, int, int count, \
                                            uint32_t bytes, int, int, uint32_t chip_gap,    \
                                            uint32_t device_gap) {                          \
    engine::move_bursts(false, chip, device, count, bytes, chip_gap, device_gap);           \
  }
PTO_BURSTS(b8)
PTO_BURSTS(b16)
PTO_BURSTS(b32)
