# Takes an x86 processor from reset to 64-bit mode with its vector registers on, and calls `run_job`.
# No interrupt table is set up, so any exception ends as a triple fault, which stops Bochs.

.section .boot, "ax"
.code16
.globl _start
_start:
    cli
    lgdtl descriptor_table_pointer
    movl $0x40620, %eax             # OSXSAVE, OSXMMEXCPT, OSFXSR and PAE
    movl %eax, %cr4
    movl $top_page_table, %eax
    movl %eax, %cr3
    movl $0xC0000080, %ecx          # EFER
    rdmsr
    orl $0x100, %eax                # long mode
    wrmsr
    movl $0x80000023, %eax          # paging, protection and a floating-point unit
    movl %eax, %cr0
    ljmpl $8, $long_mode

.code64
long_mode:
    movl $0x1000000, %esp
    movl $0xD, %eax                 # which registers does this processor have?
    xorl %ecx, %ecx
    cpuid
    andl $0xE7, %eax                # those of x87, SSE, AVX and AVX-512
    xorl %edx, %edx
    xorl %ecx, %ecx
    xsetbv
    call run_job
    xchgw %bx, %bx                  # Bochs's breakpoint
    ud2

.balign 8
descriptor_table:
    .quad 0
    .quad 0x00209B0000000000        # 64-bit code
descriptor_table_pointer:
    .word 15
    .long descriptor_table

# The first GiB is mapped to itself, in pages of 2 MiB.
.balign 4096
top_page_table:
    .quad middle_page_table + 3
.balign 4096
middle_page_table:
    .quad page_directory + 3
.balign 4096
page_directory:
.set page, 0
.rept 512
    .quad (page << 21) + 0x83
    .set page, page + 1
.endr
