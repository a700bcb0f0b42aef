package api

import "iter"

// Blocks yields the range's whole blocks in order. Without a BlockSize, each number is one.
func (r Range) Blocks() iter.Seq[Span] {
	size := HostPort(max(r.BlockSize, 1))
	return func(yield func(Span) bool) {
		for _, span := range r.Ports {
			for first := span.First; first+size-1 <= span.Last; first += size {
				if !yield(Span{first, first + size - 1}) {
					return
				}
			}
		}
	}
}

// BlocksFor returns how many of the range's blocks a port takes.
func (r Range) BlocksFor(p Port) int { return (p.Size()-1)/max(r.BlockSize, 1) + 1 }

// Footprint returns the numbers that a port of the range keeps from others:
// its own, and the rest of its last block.
func (r Range) Footprint(p Port) Span {
	return Span{p.HostPort, p.HostPort + HostPort(r.BlocksFor(p)*max(r.BlockSize, 1)) - 1}
}

func (r Range) validateBlocks() error {
	switch {
	case r.BlockSize == 0:
		return nil
	case r.BlockSize < 0:
		return invalid("blockSize", "blockSize %d is negative", r.BlockSize)
	case r.ManagedBy.Foreign():
		return invalid("blockSize", "%s picks the numbers, and knows of no blocks; leave blockSize out", r.ManagedBy)
	}
	for _, span := range r.Ports {
		if span.Size() < r.BlockSize {
			return invalid("blockSize", "%s is smaller than one block of %d; widen it", span, r.BlockSize)
		}
		if r.BlockSize%2 == 0 && span.First%2 != 0 {
			return invalid("ports", "blocks are counted from a span's first number, so those of %s would start on odd numbers; start it at %d", span, span.First+1)
		}
	}
	return nil
}
