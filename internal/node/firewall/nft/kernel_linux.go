package nft

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/addresses"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/dockerd"
	"github.com/berth/berth/internal/node/firewall/flows"
	"github.com/berth/berth/internal/wait"
)

// Supported reports whether this system has the kernel part.
const Supported = true

// Kernel keeps the table of the network namespace in which it was opened. It
// is safe for concurrent use.
type Kernel struct {
	log     *slog.Logger
	closers []func() // run in reverse
	altered chan struct{}
	wake    chan struct{} // tells the sweeper that there is work
	queued  chan struct{} // tells the backlog's writer the same
	cuts    flows.CutList
	routes  *addresses.Watcher
	docker  dockerd.Finder

	// Reads have their own connection, so that no change waits for one.
	reading sync.Mutex
	reader  *link

	// mu guards the fields below. Whatever a claim or a flow can cause holds it
	// for a millisecond or two at a time.
	mu     sync.Mutex
	writer *link
	// plan has no rules until Install.
	plan
	// layout and classes are what the table has.
	layout  layout
	classes map[firewall.AccessClass]bool
	// former are addresses that the host has had.
	former addresses.Host
	broken bool // the table may differ from rules
	// backlog has the edits that neither the rules' entries nor the table have yet.
	backlog firewall.Backlog
	// restUntil is when the next heavy edits may be written.
	restUntil time.Time
	due       flows.Sweep
}

// Open takes charge of the table, but leaves it as it is until
// [Kernel.Install]. It fails with [ErrBusy] if another process has it.
func Open(log *slog.Logger) (*Kernel, error) {
	k := &Kernel{log: log, altered: make(chan struct{}, 1), wake: make(chan struct{}, 1), queued: make(chan struct{}, 1)}
	if err := k.open(); err != nil {
		k.Close()
		return nil, err
	}
	return k, nil
}

func (k *Kernel) open() error {
	for _, l := range []**link{&k.reader, &k.writer} {
		var err error
		if *l, err = dial(); err != nil {
			return err
		}
		k.closers = append(k.closers, (*l).close)
	}
	if _, err := k.reader.installed(); err != nil {
		return err
	}
	for _, start := range []func() (func(), error){lockNamespace, k.startMonitor, k.startHostWatch, k.startSweeper, k.startCutExpiry, k.startExpiry, k.startBacklog, k.startDockerWatch} {
		stop, err := start()
		if err != nil {
			return err
		}
		k.closers = append(k.closers, stop)
	}
	k.noteFlowsOfTable()
	return nil
}

// noteFlowsOfTable keeps the flows that a table in place has cut, and lets the first
// sweep end those that it has forwarded, where the rules no longer do.
func (k *Kernel) noteFlowsOfTable() {
	k.cuts.Refresh(k.reader.readCuts(), time.Now())
	listed, _ := k.reader.listPorts(nil) // no table, no forwards
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, p := range listed {
		if p.Action == firewall.ActionForward {
			k.due.NoteFormerForward(p)
		}
	}
}

// Table reports whether there is a table in place, and returns the ranges that it guards.
func (k *Kernel) Table() (ranges []firewall.ListedRange, installed bool, err error) {
	k.reading.Lock()
	defer k.reading.Unlock()
	if installed, err = k.reader.installed(); installed && k.reader.checkIntact() == nil {
		ranges, err = k.reader.listRanges()
	}
	return ranges, installed, err
}

// Close finishes what is queued, and lets go of the table. The rules stay in force.
func (k *Kernel) Close() {
	for _, stop := range slices.Backward(k.closers) {
		stop()
	}
	k.closers = nil
}

// Install puts a whole rule set in force, in one transaction, and takes it
// over: from then on the caller changes it only through [Kernel.Update], and
// reads only its ranges. After the first time, it sends only the difference.
func (k *Kernel) Install(next *firewall.Rules) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	last := k.rules
	k.backlog = firewall.Backlog{}
	k.take(next)
	if last == nil {
		return k.rebuild()
	}
	u := update{reshapes: true, entries: last.Diff(next), access: last.DiffAccess(next), lists: diffLists(last.Sources, next.Sources)}
	k.due.Note(u.entries)
	k.due.NoteAccess(u.access)
	if !last.SameRanges(next) {
		k.due.NoteRanges(last)
		k.early = false
	} else if !api.SameValues(last.Sources, next.Sources) {
		k.due.NoteSources(last)
	}
	return k.increment(u)
}

// Update removes and puts claims. It follows an Install. A claim's change is
// one transaction, in force when Update returns, unless it is too large for
// that or many large ones have just been made: then it is queued.
func (k *Kernel) Update(removed, put []api.Claim) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	began := time.Now()
	change, weight, changed := k.backlog.Take(k.rules, removed, put, k.allowance(began))
	if !changed && !k.broken {
		return nil
	}
	if weight > firewall.LightWeight {
		defer k.rest(began)
	}
	if !k.backlog.Empty() {
		wait.Wake(k.queued)
	}
	if change.Empty() && !k.broken {
		return nil
	}
	return k.write(change)
}

// Repair builds the table anew. Call it after [Kernel.Altered] has fired, and
// some time after an error. Before the first Install it does nothing.
func (k *Kernel) Repair() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.rules == nil {
		return nil
	}
	return k.rebuild()
}

// Altered fires when something else has changed the table, or may have.
func (k *Kernel) Altered() <-chan struct{} { return k.altered }

// background runs a task until the function that it returns is called.
func background(task func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { task(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// Remove deletes the table, and reports whether there was one. It fails with
// [ErrBusy] while an agent runs, since that would put it back.
func Remove() (bool, error) {
	l, err := dial()
	if err != nil {
		return false, err
	}
	defer l.close()
	installed, err := l.installed()
	if err != nil {
		return false, err
	}
	unlock, err := lockNamespace()
	if err != nil {
		return false, err
	}
	defer unlock()
	return installed, l.transact((*transaction).deleteTable)
}

// CheckRouting returns an error if the host does not route packets of the
// target's family, without which only the host itself reaches the target.
func CheckRouting(target netip.Addr) error {
	key := pick(familyOf(target), "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding")
	if value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(key, ".", "/")); string(value) == "0\n" {
		return fmt.Errorf("this host does not route packets; run: sysctl -w %s=1", key)
	}
	return nil
}
