# setup.py supplies TORCH_VERSION and the paths of torch, Python and pybind11. find_package(Torch)
# is avoided because a CUDA build of torch makes it demand the CUDA toolkit.
cmake_minimum_required(VERSION 3.22)
project(pypto_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wno-psabi)
include_directories(csrc)

option(SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(LOOP_OPTIMISATION -O3)
if(SANITIZE)
  set(LOOP_OPTIMISATION -O1) # Unrolling instrumented loops takes many minutes.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

# at::parallel_for is inline OpenMP code. Its symbols resolve to the runtime that torch loads,
# so no second runtime is linked.
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE ${TORCH_INCLUDE_DIRS})
target_link_directories(libtorch INTERFACE ${TORCH_LIBRARY_DIRS})
target_link_libraries(libtorch INTERFACE c10 torch_cpu)
target_compile_options(libtorch INTERFACE -fopenmp)

# The oldest instruction set comes first. Where several objects define one inline function, the
# linker keeps the first copy, which must run on every processor.
set(ISAS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  list(APPEND ISAS avx2 avx512)
  set(avx2_FLAGS -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512_FLAGS ${avx2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mtune=skylake-avx512 -mprefer-vector-width=512)
endif()

file(GLOB OP_SOURCES CONFIGURE_DEPENDS csrc/ops/*/*.cpp)
file(GLOB LOOP_SOURCES CONFIGURE_DEPENDS csrc/cpu/*/*.cpp)
# These need an extension, and are compiled only for it.
set(PRODUCTS ${CMAKE_SOURCE_DIR}/csrc/cpu/products)
set(BF16_SOURCES ${PRODUCTS}/bfloat16.cpp ${PRODUCTS}/picked_rows.cpp)
list(REMOVE_ITEM LOOP_SOURCES ${BF16_SOURCES} ${PRODUCTS}/fp8_lookup.cpp)
file(GLOB SIM_SOURCES CONFIGURE_DEPENDS csrc/sim/*.cpp)

add_library(pypto_ops MODULE ${OP_SOURCES})
target_link_libraries(pypto_ops PRIVATE libtorch)
# Most of a file's compile time goes to torch's headers, so several files share one pass over them.
set_target_properties(pypto_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)

# add_loops(NAME ISA SOURCES... [FLAGS ...]) compiles inner loops for one instruction set.
function(add_loops name isa)
  cmake_parse_arguments(ARG "" "" FLAGS ${ARGN})
  add_library(${name} OBJECT ${ARG_UNPARSED_ARGUMENTS})
  target_compile_definitions(${name} PRIVATE PYPTO_ISA=${isa})
  target_compile_options(${name} PRIVATE ${LOOP_OPTIMISATION} -fopenmp-simd -fno-math-errno
    -fno-trapping-math -ffp-contract=fast ${${isa}_FLAGS} ${ARG_FLAGS})
  target_link_libraries(pypto_ops PRIVATE ${name})
endfunction()

foreach(isa IN LISTS ISAS)
  add_loops(loops_${isa} ${isa} ${LOOP_SOURCES})
endforeach()
# Only the matrix products are compiled for the extensions in csrc/cpu/shared/extensions.h.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_loops(int8_avx2 avx2 ${PRODUCTS}/integers.cpp FLAGS -mavxvnni -DPYPTO_INT8_DOTS)
  add_loops(int8_avx512 avx512 ${PRODUCTS}/integers.cpp FLAGS -mavx512vnni -DPYPTO_INT8_DOTS)
  add_loops(bf16_avx512 avx512 ${BF16_SOURCES} csrc/cpu/loss/linear_cross_entropy.cpp
    csrc/cpu/loss/linear_cross_entropy_backward.cpp FLAGS -mavx512bf16)
  add_loops(fp8_avx512 avx512 ${PRODUCTS}/fp8_lookup.cpp FLAGS -mavx512bf16 -mavx512vbmi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_loops(int8_neon baseline ${PRODUCTS}/integers.cpp
    FLAGS -march=armv8.2-a+dotprod -DPYPTO_INT8_DOTS)
endif()
install(TARGETS pypto_ops DESTINATION .)

add_library(pypto_sim MODULE ${SIM_SOURCES})
target_link_libraries(pypto_sim PRIVATE libtorch)
install(TARGETS pypto_sim DESTINATION .)

add_library(_build MODULE csrc/build_info.cpp csrc/snapshot.cpp csrc/symbols.cpp)
set_target_properties(_build PROPERTIES PREFIX "" SUFFIX ${PYTHON_MODULE_SUFFIX})
target_include_directories(_build SYSTEM PRIVATE ${PYTHON_INCLUDE_DIR} ${PYBIND11_INCLUDE_DIR})
list(JOIN ISAS " " ISA_NAMES)
target_compile_definitions(_build PRIVATE
  BUILD_TORCH="${TORCH_VERSION}" BUILD_ISAS="${ISA_NAMES}"
  BUILD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _build DESTINATION .)
