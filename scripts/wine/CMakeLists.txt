# llama.cpp's libraries for Windows, in the least time that leaves decoding at full speed.
cmake_minimum_required(VERSION 3.21)
project(llama_for_wine C CXX)

set(CMAKE_C_FLAGS_RELEASE -DNDEBUG)
set(CMAKE_CXX_FLAGS_RELEASE -DNDEBUG)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
# On Windows GCC spills vectors to a stack that it does not align.
add_compile_options(-w -pipe -Wa,-mbig-obj -Wa,-muse-unaligned-vector-move)
add_link_options(-s)
add_subdirectory(${LLAMA_SOURCE} llama)

set_target_properties(llama mtmd PROPERTIES PREFIX "")
target_compile_options(ggml-base PRIVATE -O2)
target_compile_options(ggml-cpu PRIVATE -O3)
# MinGW's headers lack the power throttling of Windows 8.
target_compile_definitions(ggml-cpu PRIVATE _WIN32_WINNT=0x0601)

# These run for each token. The rest is not optimised.
set(busy llama-batch llama-context llama-graph llama-kv-cache llama-vocab unicode)
list(TRANSFORM busy REPLACE .+ ${LLAMA_SOURCE}/src/\\0.cpp)
set_source_files_properties(${busy} TARGET_DIRECTORY llama
    PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
set(standard <algorithm> <cmath> <functional> <map> <memory> <mutex> <random> <regex> <set>
    <sstream> <string> <thread> <unordered_map> <unordered_set> <vector>)
target_precompile_headers(llama PRIVATE ${standard})
target_precompile_headers(mtmd PRIVATE ${standard})
