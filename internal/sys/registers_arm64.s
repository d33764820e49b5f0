#include "textflag.h"

// A device is in the outer shareable domain, which Go's atomics are not promised to reach.
#define OSHLD $0x1
#define OSHST $0x2
#define ST $0xe

TEXT ·store32(SB), NOSPLIT, $0-12
	MOVD  register+0(FP), R0
	MOVWU value+8(FP), R1
	DMB   OSHST // The request and its record come before the doorbell.
	MOVW  R1, (R0)
	RET

TEXT ·store64(SB), NOSPLIT, $0-16
	MOVD register+0(FP), R0
	MOVD value+8(FP), R1
	DMB  OSHST // The request and its record come before the doorbell.
	MOVD R1, (R0)
	RET

TEXT ·flush64(SB), NOSPLIT, $0-16
	MOVD register+0(FP), R0
	MOVD value+8(FP), R1
	DSB  ST // The request and its record come before the doorbell.
	MOVD R1, (R0)
	DSB  ST // The doorbell leaves now, before the unlock lets another processor ring it.
	RET

// A block is loaded whole and then stored whole. A load between its stores would end the combining
// of writes, and the block would cross the bus in pieces.
#define COPY_BLOCK VLD1.P 64(R1), [V0.D2, V1.D2, V2.D2, V3.D2]; VST1.P [V0.D2, V1.D2, V2.D2, V3.D2], 64(R0)

TEXT ·burst(SB), NOSPLIT, $0-40
	MOVD to+0(FP), R0
	MOVD first+8(FP), R1
	MOVD firstBlocks+16(FP), R2
	MOVD secondBlocks+32(FP), R3
	DSB  ST // The data, the request and its record come before the copy.

next:
	CBNZ R2, block
	CBZ  R3, done
	MOVD second+24(FP), R1
	MOVD R3, R2
	MOVD ZR, R3

block:
	COPY_BLOCK
	SUB $1, R2
	B   next

done:
	DSB ST // The copy leaves now, before a later doorbell or the unlock.
	RET

TEXT ·burstBlock(SB), NOSPLIT, $0-16
	MOVD to+0(FP), R0
	MOVD from+8(FP), R1
	DSB  ST // The data, the request and its record come before the copy.
	COPY_BLOCK
	DSB ST // The copy leaves now, before a later doorbell or the unlock.
	RET

// Earlier stores reach a device before later ones.
TEXT ·ToDevice(SB), NOSPLIT, $0-0
	DMB OSHST
	RET

// Earlier loads come before later loads and stores.
TEXT ·FromDevice(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
