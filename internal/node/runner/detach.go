package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/runner/execfd"
)

var errDetached = errors.New("the program is handed over")

// Detached are programs on their way from one group to another, across an exec
// of this process. Their output is copied and their claims are held, but nobody
// checks or restarts them.
type Detached struct {
	lines   *console
	members []detachedMember
}

type detachedMember struct {
	savedMember
	Record record `json:"record,omitzero"`
	// running is nil between two runs.
	running *piped
}

// CanDetach returns an error if a program would not outlast an exec.
func (g *Group) CanDetach() error {
	for _, o := range g.lines.open() {
		if o.unguarded {
			return fmt.Errorf("%s would be killed, since it was started without /bin/sh to watch over it", o.name)
		}
	}
	return nil
}

// Detach empties the group, and stops nothing. The companions last until the exec.
func (g *Group) Detach() *Detached {
	d := &Detached{lines: g.lines, members: make([]detachedMember, len(g.members))}
	var halting sync.WaitGroup
	for i, name := range g.names() {
		m, to := g.members[name], &d.members[i]
		halting.Go(func() {
			if m.halt != nil {
				to.running = m.halt(errDetached)
			}
			to.savedMember = savedMember{Spec: saveSpec(m.spec), Avoid: m.in.Claim.Avoid, Node: m.in.node}
			if m.in.lease != nil {
				to.Claim = new(m.in.lease.leave())
			}
			g.records.edit(name, func(r *record) { to.Record = *r })
		})
	}
	halting.Wait()
	clear(g.members)
	g.used = false
	return d
}

// Attach has an empty group keep the programs running, and returns their claims.
// Complete gives each its companions, for which Attach waits only briefly.
func (g *Group) Attach(ctx context.Context, d *Detached, complete func(Spec) Spec) (claims []api.Claim) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	g.lines = d.lines
	var starting sync.WaitGroup
	for _, m := range d.members {
		in := g.restore(complete(m.Spec.spec()), m.savedMember)
		g.records.edit(in.Claim.Name, func(r *record) { *r = m.Record })
		if m.Claim != nil {
			claims = append(claims, *m.Claim)
			starting.Go(func() { _ = in.accompany(ctx) }) // watch tries again, and logs
		}
	}
	starting.Wait()
	for _, m := range d.members {
		g.watch(g.members[m.Spec.Claim.Name].in, m.running)
	}
	return claims
}

// Stop ends programs that no group will have. Their claims are freed as those of any process that is gone.
func (d *Detached) Stop(timeout time.Duration) {
	var stopping sync.WaitGroup
	for _, m := range d.members {
		if m.running != nil {
			stopping.Go(func() { m.running.stop(timeout) })
		}
	}
	stopping.Wait()
}

// Packed is [Detached] as data, with the numbers of its descriptors.
type Packed struct {
	Members []packedMember `json:"members"`
	Outputs []packedOutput `json:"outputs"`
}

type packedMember struct {
	detachedMember
	Child *packedChild `json:"child,omitzero"`
}

type packedChild struct {
	PID int `json:"pid"`
	// Status is set if it has ended, and the kernel has told that already.
	Status  *int `json:"status,omitzero"`
	Guard   int  `json:"guard"`
	GuardFD int  `json:"guardFD"`
	// OutputFD is that of one of the outputs, or zero if its own has ended.
	OutputFD int `json:"outputFD,omitzero"`
}

type packedOutput struct {
	Name string `json:"name"`
	FD   int    `json:"fd"`
	Rest []byte `json:"rest,omitempty"`
}

// Pack is the last step before the exec, and cannot be undone. From then on the
// programs' output waits in their pipes, and the status of one that ends waits in the kernel.
func (d *Detached) Pack() (p Packed, err error) {
	for _, o := range d.lines.open() {
		widen(o.pipe)
	}
	fds := map[*output]int{}
	for _, o := range d.lines.interrupt() {
		if fds[o], err = execfd.Pass(o.pipe); err != nil {
			return p, fmt.Errorf("passing on the output of %s: %w", o.name, err)
		}
		p.Outputs = append(p.Outputs, packedOutput{o.name, fds[o], o.rest})
	}
	for _, m := range d.members {
		packed := packedMember{detachedMember: m}
		// One without a guard dies with its thread, and is started again.
		if c := m.running; c != nil && c.guard != nil {
			packed.Child = &packedChild{PID: c.pid, Guard: c.guard.process.Pid, OutputFD: fds[c.output]}
			if packed.Child.GuardFD, err = execfd.Pass(c.guard.input); err != nil {
				return p, fmt.Errorf("passing on the guard of %s: %w", c.name, err)
			}
			if c.reaping.Lock(); c.hasExited() {
				packed.Child.Status = &c.status
			}
		}
		p.Members = append(p.Members, packed)
	}
	return p, nil
}

// Unpack is the first step after the exec. The programs' output goes to out from then on.
func (p Packed) Unpack(out io.Writer) *Detached {
	d := &Detached{lines: newConsole(out)}
	for _, m := range p.Members {
		d.lines.fit(m.Spec.Claim.Name)
	}
	ended := &output{copied: make(chan struct{})}
	close(ended.copied)
	outputs := map[int]*output{0: ended}
	for _, o := range p.Outputs {
		outputs[o.FD] = d.lines.follow(&output{name: o.Name, pipe: execfd.Take(o.FD, o.Name), rest: o.Rest})
	}
	for _, m := range p.Members {
		if m.Child != nil {
			m.running = &piped{m.Child.unpack(), outputs[m.Child.OutputFD]}
		}
		d.members = append(d.members, m.detachedMember)
	}
	return d
}

func (p packedChild) unpack() *child {
	shell, _ := os.FindProcess(p.Guard) // on Unix that never fails
	c := &child{pid: p.PID, guard: &guard{shell, execfd.Take(p.GuardFD, "guard")}, exited: make(chan struct{})}
	if p.Status == nil {
		go c.reap()
	} else {
		c.status = *p.Status
		close(c.exited)
	}
	return c
}
