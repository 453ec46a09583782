// A Linux program that maps its standard input, a file, as the job's memory, and calls `run_job`.

.section .boot, "ax"
.globl _start
_start:
    mov x0, #0x1000000              // the address
    mov x1, #0x10000000             // the most bytes
    mov x2, #3                      // PROT_READ | PROT_WRITE
    mov x3, #0x11                   // MAP_SHARED | MAP_FIXED
    mov x4, #0
    mov x5, #0
    mov x8, #222                    // mmap
    svc #0
    bl run_job
    mov x0, #0
    mov x8, #93                     // exit
    svc #0
