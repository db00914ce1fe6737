// Windows ends a process whose stack overflows. Wine may end only the thread, which leaves the
// process waiting for ever.
#include <windows.h>

static HANDLE started;

static DWORD WINAPI end_after(void* thread) {
    SetEvent(started);
    WaitForSingleObject(thread, INFINITE);
    return TerminateProcess(GetCurrentProcess(), STATUS_STACK_OVERFLOW);
}

// Ends the process when the calling thread is gone. It waits for its own thread to start, since
// Wine prints an error if a process exits during that.
__declspec(dllexport) void end_with_this_thread(void) {
    started = CreateEventA(NULL, FALSE, FALSE, NULL);
    HANDLE thread = OpenThread(SYNCHRONIZE, FALSE, GetCurrentThreadId());
    if (CreateThread(NULL, 0, end_after, thread, 0, NULL)) WaitForSingleObject(started, INFINITE);
}
