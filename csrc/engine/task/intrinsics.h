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

constexpr engine::Pipe PIPE_S = engine::Pipe::S, PIPE_V = engine::Pipe::V, PIPE_M = engine::Pipe::M,
                       PIPE_MTE1 = engine::Pipe::MTE1, PIPE_MTE2 = engine::Pipe::MTE2,
                       PIPE_MTE3 = engine::Pipe::MTE3, PIPE_FIX = engine::Pipe::FIX,
                       PIPE_ALL = engine::Pipe::ALL;
enum { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
using engine::set_flag;
using engine::wait_flag;
#define pipe_barrier engine::barrier

// The host's caches need no upkeep.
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
