// Wine 8 fails at four of zig's calls. zig.exe alone loads this file in the
// place of version.dll, and it redirects those calls.
#define VER_H  // Leaves out the declarations of the real library.
#include <windows.h>

typedef int Status;
typedef void* Pointer;
enum { NOT_IMPLEMENTED = 0xC0000002, INVALID_CLASS = 0xC0000003 };
enum { LOCK_CONFLICT = 0xC0000054, LOCK_NOT_GRANTED = 0xC0000055 };

// zig uses the real library only to look for Visual Studio.
#define ABSENT(name) \
    __declspec(dllexport) int name(void) { return 0; }
ABSENT(GetFileVersionInfoSizeW)
ABSENT(GetFileVersionInfoW)
ABSENT(VerQueryValueW)

Status NtLockFile(HANDLE, HANDLE, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, BYTE, BYTE);
Status NtUnlockFile(HANDLE, Pointer, Pointer, Pointer, Pointer);
Status NtSetInformationFile(HANDLE, Pointer, Pointer, ULONG, int);
Status NtQueryInformationFile(HANDLE, Pointer, Pointer, ULONG, int);
Status NtOpenFile(HANDLE*, ULONG, Pointer, Pointer, ULONG, ULONG);

// Wine locks and unlocks only if it is given no block for the outcome.
static Status lock(HANDLE file, HANDLE event, Pointer callback, Pointer data, Pointer outcome,
                   Pointer start, Pointer size, Pointer key, BYTE at_once, BYTE exclusive) {
    const Status status = NtLockFile(file, event, 0, 0, 0, start, size, 0, at_once, exclusive);
    return status == (Status)LOCK_CONFLICT ? LOCK_NOT_GRANTED : status;
}

static Status unlock(HANDLE file, Pointer outcome, Pointer start, Pointer size, ULONG key) {
    return NtUnlockFile(file, 0, start, size, 0);
}

// At an older Windows's answer, zig deletes and renames files in the older way.
static Status set(HANDLE file, Pointer outcome, Pointer information, ULONG size, int kind) {
    const Status status = NtSetInformationFile(file, outcome, information, size, kind);
    return status == (Status)NOT_IMPLEMENTED ? INVALID_CLASS : status;
}

// Wine takes a path that is relative to an open folder as relative to the current one.
static Status attributes(Pointer name, Pointer information) {
    enum { SHARE_ALL = 7, BASIC = 4, BASIC_BYTES = 40 };
    HANDLE file;
    Pointer outcome[2];
    Status status = NtOpenFile(&file, FILE_READ_ATTRIBUTES, name, outcome, SHARE_ALL, 0);
    if (status) return status;
    status = NtQueryInformationFile(file, outcome, information, BASIC_BYTES, BASIC);
    CloseHandle(file);
    return status;
}

static void redirect(const char* name, Pointer replacement) {
    BYTE* const program = (BYTE*)GetModuleHandleW(0);
    const IMAGE_NT_HEADERS* header = (Pointer)(program + ((IMAGE_DOS_HEADER*)program)->e_lfanew);
    const IMAGE_DATA_DIRECTORY table =
        header->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IAT];
    Pointer* const imports = (Pointer*)(program + table.VirtualAddress);
    const Pointer original = GetProcAddress(GetModuleHandleW(L"ntdll"), name);
    DWORD protection;
    VirtualProtect(imports, table.Size, PAGE_READWRITE, &protection);
    for (size_t i = 0; i < table.Size / sizeof *imports; i++) {
        if (imports[i] == original) imports[i] = replacement;
    }
}

BOOL WINAPI DllMain(HINSTANCE library, DWORD event, LPVOID reserved) {
    if (event == DLL_PROCESS_ATTACH) {
        redirect("NtLockFile", lock);
        redirect("NtUnlockFile", unlock);
        redirect("NtSetInformationFile", set);
        redirect("NtQueryAttributesFile", attributes);
    }
    return TRUE;
}
