#include "textflag.h"

// A work.Completion has 64 bytes: the kernel's 48, with the status at 8, the kind at 12 and the flags
// at 36, and then the tag and the timestamp. The test holds this to copyPortably.
TEXT ·copyCompletions(SB), NOSPLIT, $0-52
	MOVQ dst_base+0(FP), DI
	MOVQ dst_len+8(FP), CX
	MOVQ slots+24(FP), SI
	MOVQ stride+32(FP), BX
	XORL AX, AX
	XORL DX, DX
	MOVL $-1, R8
	PXOR X3, X3

	// CX counts up to zero from minus dst's size, and DI is its end.
	IMULQ $-64, CX
	SUBQ  CX, DI

next:
	MOVOU 0(SI), X0
	MOVOU 16(SI), X1
	MOVOU 32(SI), X2
	ORL   8(SI), AX
	ANDL  12(SI), R8
	ORL   36(SI), DX
	MOVOU X0, 0(DI)(CX*1)
	MOVOU X1, 16(DI)(CX*1)
	MOVOU X2, 32(DI)(CX*1)
	MOVOU X3, 48(DI)(CX*1)
	ADDQ  BX, SI
	ADDQ  $64, CX
	JNZ   next

	MOVL AX, statuses+40(FP)
	MOVL DX, flags+44(FP)
	MOVL R8, kinds+48(FP)
	RET
