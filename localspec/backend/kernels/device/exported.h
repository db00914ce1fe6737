// Marks a function that Python calls.
#pragma once

#define EXPORTED extern "C" __attribute__((visibility("default")))
