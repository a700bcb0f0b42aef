// Package history drives clients against a cluster, records what they were
// told, and checks with Porcupine that one correct server could have said it.
package history

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// The clients fight over few names and fewer numbers. A name may be claimed on
// either node of its group, and groups are independent, so each is checked alone.
const (
	groups        = 4
	namesPerGroup = 8
	rangeSize     = 3
)

type kind int

const (
	claim kind = iota
	release
	read
)

// grant is a claim as a client saw it. Each request for a claim has a service
// of its own, which identifies the grant even when its reply was lost.
type grant struct {
	service, uid, node string
	port               api.HostPort
}

type operation struct {
	kind        kind
	group, name int
	node        string // claim
	service     string // claim
	uid         string // release

	grant grant    // what a claim or a read returned
	code  api.Code // empty for success

	call, done int64
}

// History is a record of operations. It is safe for concurrent use.
type History struct {
	began time.Time

	mu         sync.Mutex
	operations []operation
	lastUID    [groups][namesPerGroup]string
}

// Start creates the range and nodes that the clients use.
func Start(ctx context.Context, berth *client.Client) (*History, error) {
	if _, err := berth.PutRange(ctx, api.Range{Name: api.DefaultRange, Ports: api.Spans{{First: 7000, Last: 7000 + rangeSize - 1}}}); err != nil {
		return nil, err
	}
	for i := range 2 * groups {
		if _, err := berth.PutNode(ctx, api.Node{Name: nodeName(i/2, i%2), Address: netip.AddrFrom4([4]byte{10, 1, 0, byte(i + 1)})}); err != nil {
			return nil, err
		}
	}
	return &History{began: time.Now()}, nil
}

func nodeName(group, side int) string { return fmt.Sprintf("node-%d-%d", group, side) }

// Drive makes random calls until ctx ends or it has made limit of them. Each
// server's client must try once only, so that one call is one operation.
func (h *History) Drive(ctx context.Context, id, limit int, pause time.Duration, servers []*client.Client) {
	random := rand.New(rand.NewPCG(uint64(id), 1))
	for i := 0; i < limit && ctx.Err() == nil; i++ {
		op := operation{group: random.IntN(groups), name: random.IntN(namesPerGroup), kind: []kind{claim, claim, release, read}[random.IntN(4)]}
		op.node, op.service = nodeName(op.group, random.IntN(2)), fmt.Sprintf("op-%d-%d", id, i)
		h.mu.Lock()
		op.uid = h.lastUID[op.group][op.name]
		h.mu.Unlock()
		if op.kind == release && op.uid == "" {
			op.kind = read
		}
		_ = h.do(context.WithoutCancel(ctx), servers[random.IntN(len(servers))], op) // failures are part of the history
		time.Sleep(pause)
	}
}

// Finish reads every name, which shows any claim that was lost.
func (h *History) Finish(ctx context.Context, berth *client.Client) error {
	for i := range groups * namesPerGroup {
		if err := h.do(ctx, berth, operation{kind: read, group: i / namesPerGroup, name: i % namesPerGroup}); err != nil && api.CodeOf(err) != api.CodeNotFound {
			return err
		}
	}
	return nil
}

func (h *History) do(ctx context.Context, berth *client.Client, op operation) (err error) {
	name := fmt.Sprintf("claim-%d-%d", op.group, op.name)
	var got api.Claim
	op.call = int64(time.Since(h.began))
	switch op.kind {
	case claim:
		got, err = berth.PutClaim(ctx, api.Claim{Name: name, Node: op.node, Service: op.service, Ports: []api.Port{{Name: "p"}}})
	case release:
		err = berth.Release(ctx, name, op.uid)
	case read:
		got, err = berth.Claim(ctx, name)
	}
	op.done = int64(time.Since(h.began))
	if op.code = api.CodeOf(err); err != nil && op.code == "" {
		op.code = api.CodeOutcomeUnknown
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil && op.kind != release {
		op.grant = grant{got.Service, got.UID, got.Node, got.Ports[0].HostPort}
		h.lastUID[op.group][op.name] = got.UID
	}
	h.operations = append(h.operations, op)
	return err
}

// Tally counts the operations by how they ended.
type Tally struct{ Granted, Released, Refused, Unavailable, Unknown int }

// Tally returns the counts so far.
func (h *History) Tally() (t Tally) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, op := range h.operations {
		switch {
		case op.code == api.CodeOutcomeUnknown:
			t.Unknown++
		case op.code == api.CodeUnavailable:
			t.Unavailable++
		case op.kind == read:
		case op.code != "":
			t.Refused++
		case op.kind == claim:
			t.Granted++
		default:
			t.Released++
		}
	}
	return t
}
