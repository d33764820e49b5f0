package mlx5

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// maxBlueFlameRegs is how many QPs get a BlueFlame register. Every two take a UAR, of which all the
// processes on an adapter may have only a few hundred between them.
const maxBlueFlameRegs = 32

// largestPage is the largest that Linux has on amd64 or arm64. A UAR page above it is refused.
const largestPage = 64 << 10

// uarPage is one system page of the adapter's memory. It holds one UAR, or with pages above 4 KiB
// perhaps several, whose numbers follow on from the first.
type uarPage struct {
	*sys.Registers
	handle sys.Handle
	first  uint32
}

// doorbell is where a QP announces sends. Either it is a BlueFlame register, which is write-combined,
// takes a whole request, and has one QP, or it is an uncached word that any number of QPs store
// to at once. So no post takes a lock for it.
type doorbell struct {
	page *sys.Registers
	uar  uint32
	at   int
	// half is the size of each of a BlueFlame register's two buffers, which are used in turn, or else zero.
	half int
}

// doorbells holds a context's UARs. They are kept until it is closed.
type doorbells struct {
	dev *sys.Device
	// plain is the uncached doorbell. Its UAR also serves every CQ.
	plain doorbell
	// blueFlameSize is the size of a BlueFlame register, or zero if there are none.
	blueFlameSize int
	uarsPerPage   uint32

	mu            sync.Mutex
	pages         []uarPage
	blueFlameRegs int
	free          []doorbell
}

func (ds *doorbells) open(dev *sys.Device, resp *abi.Mlx5AllocUcontextResp) error {
	ds.dev, ds.uarsPerPage = dev, max(resp.NumUARsPerPage, 1)
	const largest = (abi.MLX5_ADAPTER_PAGE_SIZE - abi.MLX5_BF_OFFSET) / abi.MLX5_NON_FP_BFREGS_PER_UAR
	if size := resp.BFRegSize; bits.OnesCount32(size) == 1 && size >= 2*blockSize && size <= largest {
		ds.blueFlameSize = int(size)
	}
	page, err := ds.addPage(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC)
	if err != nil {
		return fmt.Errorf("get a page of doorbells: %w", err)
	}
	ds.plain = doorbell{page: page.Registers, uar: page.first, at: abi.MLX5_BF_OFFSET}
	return nil
}

func (ds *doorbells) addPage(kind uint64) (page uarPage, err error) {
	var offset uint64
	var length uint32
	err = ds.dev.Call(sys.Method{Object: abi.MLX5_IB_OBJECT_UAR, ID: abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC},
		sys.New(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, &page.handle),
		sys.Value(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, kind),
		sys.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, abi.Bytes(&offset)),
		sys.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, abi.Bytes(&length)),
		sys.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, abi.Bytes(&page.first)))
	if err != nil {
		return page, err
	}
	switch {
	case length > largestPage:
		err = fmt.Errorf("the kernel gave a page of %d bytes, and the limit is %d", length, largestPage)
	case length/abi.MLX5_ADAPTER_PAGE_SIZE < ds.uarsPerPage:
		err = fmt.Errorf("the kernel gave a page of %d bytes, which cannot hold %d UARs", length, ds.uarsPerPage)
	default:
		page.Registers, err = ds.dev.MapRegisters(offset, int(length))
	}
	if err != nil {
		return page, errors.Join(err, ds.destroy(page.handle))
	}
	ds.pages = append(ds.pages, page)
	return page, nil
}

func (ds *doorbells) destroy(page sys.Handle) error {
	return ds.dev.Call(sys.Method{Object: abi.MLX5_IB_OBJECT_UAR, ID: abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY},
		sys.Ref(abi.MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, page))
}

// get returns a BlueFlame register if one can be had, and otherwise the plain doorbell.
func (ds *doorbells) get() doorbell {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if len(ds.free) == 0 && ds.blueFlameSize > 0 && ds.blueFlameRegs < maxBlueFlameRegs {
		ds.addBlueFlameRegs()
	}
	if len(ds.free) == 0 {
		return ds.plain
	}
	bell := ds.free[0]
	ds.free = ds.free[1:]
	return bell
}

func (ds *doorbells) addBlueFlameRegs() {
	page, err := ds.addPage(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF)
	if err != nil {
		return // An adapter that has run out of UARs still works, a little more slowly.
	}
	for uar := range ds.uarsPerPage {
		for register := range abi.MLX5_NON_FP_BFREGS_PER_UAR {
			at := int(uar)*abi.MLX5_ADAPTER_PAGE_SIZE + abi.MLX5_BF_OFFSET + register*ds.blueFlameSize
			ds.free = append(ds.free, doorbell{page: page.Registers, uar: page.first + uar, at: at, half: ds.blueFlameSize / 2})
			ds.blueFlameRegs++
		}
	}
}

// put takes a doorbell back. Its next QP goes on with the buffer whose turn it is.
func (ds *doorbells) put(bell doorbell) {
	if bell.half > 0 {
		ds.mu.Lock()
		defer ds.mu.Unlock()
		ds.free = append(ds.free, bell)
	}
}

func (ds *doorbells) release() {
	for _, page := range ds.pages {
		page.Unmap()
		_ = ds.destroy(page.handle) // Closing the node, which comes next, frees one that is left.
	}
	ds.pages, ds.free = nil, nil
}
