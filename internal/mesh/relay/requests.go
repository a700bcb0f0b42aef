package relay

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	"github.com/berth/berth/internal/wait"
)

// Once this much is kept for replay, the proxy is not read until a server has
// responded. Flow control then holds the rest on the proxy's side.
const (
	maxKeptBytes    = 1 << 20
	maxKeptRequests = 256
)

// requests carries a proxy's requests to its current server. Until a server has
// responded, it keeps them for the next.
type requests struct {
	// begun is closed at the first request, settled at the first response, and
	// released once nothing is kept any more.
	begun, settled, released chan struct{}
	// first is set before begun is closed, and taken by settle.
	first request

	// mu is held while sending, which flow control may block until the
	// server's stream is closed. The goroutine that receives never takes it.
	mu       sync.Mutex
	to       grpc.ClientStream // nil before the first server
	keeping  bool
	kept     []request
	size     int
	finished bool
}

func newRequests() *requests {
	return &requests{begun: make(chan struct{}), settled: make(chan struct{}), released: make(chan struct{}), keeping: true}
}

// awaitRoom waits until another request may be read, and reports whether ctx is live.
func (q *requests) awaitRoom(ctx context.Context) bool {
	q.mu.Lock()
	crowded := q.size >= maxKeptBytes || len(q.kept) >= maxKeptRequests
	q.mu.Unlock()
	if crowded {
		wait.Until(ctx, q.released)
	}
	return ctx.Err() == nil
}

func (q *requests) add(req request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.keeping {
		if q.kept, q.size = append(q.kept, req), q.size+len(req); len(q.kept) == 1 {
			q.first = req
			close(q.begun)
		}
	}
	if q.to != nil {
		_ = q.to.SendMsg(req) // the stream's receiver learns why it ended
	}
}

// finish passes on that the proxy will send no more, and reports whether it sent anything.
func (q *requests) finish() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.finished = true; q.to != nil {
		_ = q.to.CloseSend() // as in add
	}
	return !q.keeping || len(q.kept) > 0
}

// replay makes to the current server and sends it what was kept. If that
// server is the one that responds, replay lets go of it all. Ctx is to's.
func (q *requests) replay(ctx context.Context, to grpc.ClientStream, edit func(request) request) {
	q.mu.Lock()
	if ctx.Err() == nil { // else a later server may have its place already
		q.to = to
		for _, req := range q.kept {
			_ = to.SendMsg(edit(req)) // as in add
		}
		if q.finished {
			_ = to.CloseSend()
		}
	}
	q.mu.Unlock()
	wait.Until(ctx, q.settled)
	q.mu.Lock()
	defer q.mu.Unlock()
	if ctx.Err() == nil {
		q.keeping, q.kept, q.size = false, nil, 0
		close(q.released)
	}
}

// settle notes that the current server has responded, and returns the first request.
func (q *requests) settle() request {
	first := q.first
	q.first = nil
	close(q.settled)
	return first
}
