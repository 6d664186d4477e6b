# Sections as in a cubin. An instruction has 16 bytes, and its opcode comes first.
.macro kernel name, opcode
.section .nv.constant0.\name, "a"
.section .text.\name, "a"
.quad 0x7b82, 0x15b4, \opcode, 0
.endm
kernel plain, 0x7981
kernel _ZN2my4gemmEPf, 0x7981
kernel bulk, 0x73ba
kernel mapped, 0x75b4
kernel fenced, 0x79b9
