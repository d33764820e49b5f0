#include "go_asm.h"
#include "textflag.h"

// TARGET turns the offset in R0 into an address in the Registers at R2.
#define TARGET MOVD (Registers_mapping+Mapping_Bytes)(R2), R3; ADD R3, R0

// REPORT returns, by way of f if there is a watcher.
#define REPORT(f) MOVD Registers_watcher(R2), R3; CBNZ R3, 2(PC); RET; JMP f(SB)

// A device is in the outer shareable domain, which Go's atomics are not promised to reach.
#define OSHLD $0x1
#define OSHST $0x2
#define ST $0xe

TEXT ·store32(SB), NOSPLIT, $0-20
	MOVD r+0(FP), R2
	MOVD at+8(FP), R0
	TARGET
	MOVWU value+16(FP), R1
	DMB   OSHST // The request and its record come before the doorbell.
	MOVW  R1, (R0)
	REPORT(·report32)

TEXT ·store64(SB), NOSPLIT, $0-24
	MOVD r+0(FP), R2
	MOVD at+8(FP), R0
	TARGET
	MOVD value+16(FP), R1
	DMB  OSHST // The request and its record come before the doorbell.
	MOVD R1, (R0)
	REPORT(·report64)

TEXT ·flush64(SB), NOSPLIT, $0-24
	MOVD r+0(FP), R2
	MOVD at+8(FP), R0
	TARGET
	MOVD value+16(FP), R1
	DSB  ST // The request and its record come before the doorbell.
	MOVD R1, (R0)
	DSB  ST // The doorbell leaves now, before the unlock lets another processor ring it.
	REPORT(·report64)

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

TEXT ·burstBlock(SB), NOSPLIT, $0-24
	MOVD r+0(FP), R2
	MOVD at+8(FP), R0
	TARGET
	MOVD from+16(FP), R1
	DSB  ST // The data, the request and its record come before the copy.
	COPY_BLOCK
	DSB ST // The copy leaves now, before a later doorbell or the unlock.
	REPORT(·reportBlock)

// Earlier stores reach a device before later ones.
TEXT ·ToDevice(SB), NOSPLIT, $0-0
	DMB OSHST
	RET

// Earlier loads come before later loads and stores.
TEXT ·FromDevice(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
