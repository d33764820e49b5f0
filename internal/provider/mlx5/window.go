package mlx5

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
)

// A window is bound and revoked by a UMR request, which rewrites the adapter's entry for its key.
// Its first block says which fields change, and its second has their values. A bind has a third, whose
// data segment names part of the region.
const (
	revokeSize = 2 * blockSize
	bindSize   = 3 * blockSize
	// maxWindow is the most that one data segment covers.
	maxWindow = 1 << 31
	// checkQP makes the request fail unless the window is bound to this QP.
	checkQP = 1 << 3
	// anyQP is the QP of a window that is bound to none.
	anyQP = max24
)

// putBinding writes all of a UMR request but its first segment, and returns its length.
func (q *sendQueue) putBinding(start uint32, b *provider.Bind) uint32 {
	q.fence = abi.MLX5_FENCE_MODE_INITIATOR_SMALL // The next request may use the key.
	binds := b.Length > 0
	control := (*abi.Mlx5UMRCtrlSeg)(q.ring.at(start + segmentSize))
	clear(abi.Bytes(control))
	control.Flags = abi.MLX5_UMR_INLINE | abi.MLX5_UMR_TRANSLATION_OFFSET_EN
	changes := uint64(abi.MLX5_MKEY_MASK_FREE | abi.MLX5_MKEY_MASK_KEY)
	owner := uint32(anyQP)
	if b.Type == abi.IB_MW_TYPE_2 {
		changes |= abi.MLX5_MKEY_MASK_QPN
		if binds {
			control.Flags |= abi.MLX5_FLAGS_CHECK_FREE
			owner = q.qpn
		} else {
			control.Flags |= checkQP
		}
	}
	key := (*abi.Mlx5MkeySeg)(q.ring.at(start + blockSize))
	key.Status, key.QPNMkey = abi.MLX5_MKEY_STATUS_FREE, be32(owner<<8|uint32(b.NewKey)&0xff)
	length := uint32(revokeSize)
	if binds {
		changes |= abi.MLX5_MKEY_MASK_START_ADDR | abi.MLX5_MKEY_MASK_LEN |
			abi.MLX5_MKEY_MASK_LW | abi.MLX5_MKEY_MASK_RR | abi.MLX5_MKEY_MASK_RW | abi.MLX5_MKEY_MASK_A
		key.Status, key.Flags, key.StartAddr, key.Len = 0, permissions(b.Access), be64(b.Addr), be64(b.Length)
		control.XltOctowords = be16(blockSize / segmentSize)
		*(*[blockSize / segmentSize]abi.Mlx5DataSeg)(q.ring.at(start + revokeSize)) = [blockSize / segmentSize]abi.Mlx5DataSeg{
			{ByteCount: be32(uint32(b.Length)), LKey: be32(uint32(b.RegionKey)), Addr: be64(b.Addr)},
		}
		length = bindSize
	}
	control.MkeyMask = be64(changes)
	return length
}

func permissions(access uint32) (flags uint8) {
	if access&abi.IB_UVERBS_ACCESS_REMOTE_READ != 0 {
		flags |= abi.MLX5_PERM_REMOTE_READ
	}
	if access&abi.IB_UVERBS_ACCESS_REMOTE_WRITE != 0 {
		flags |= abi.MLX5_PERM_REMOTE_WRITE
	}
	if access&abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC != 0 {
		flags |= abi.MLX5_PERM_ATOMIC
	}
	return flags
}
