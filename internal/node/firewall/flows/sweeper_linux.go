package flows

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/wait"
)

// Sweeper deletes the tracking of flows that the rules no longer allow, or now
// send elsewhere. NAT is decided once for a flow, so without that a UDP caller
// would go on reaching a port's former owner. Reading the flows takes
// milliseconds at best, so it happens beside the changes, for many at a time.
type Sweeper struct {
	table   Table
	cuts    *CutList
	wake    chan struct{}
	log     *slog.Logger
	tracker *tracker
}

// Table is the kernel's table, as the sweeper needs it.
type Table interface {
	// TakeDue hands over the work that changes have left. It has none while the table may differ from the rules.
	TakeDue() (due Sweep, ok bool)
	// Retry takes back the work of a sweep that failed.
	Retry(failed Sweep)
	// Read calls a function with the rules, which do not change meanwhile.
	Read(func(*firewall.Rules))
	Cut([]Flow) error
	Uncut([]Flow) error
	// Host describes the host as it is now.
	Host() Host
	// Calling takes the ports from which UDP calls were under way, some time after the ranges had changed.
	Calling([]uint16)
}

// NewSweeper opens connection tracking in the caller's network namespace.
func NewSweeper(table Table, cuts *CutList, wake chan struct{}, log *slog.Logger) (s Sweeper, err error) {
	s = Sweeper{table: table, cuts: cuts, wake: wake, log: log}
	if s.tracker, err = dialTracker(); err != nil {
		return s, fmt.Errorf("opening connection tracking: %w", err)
	}
	return s, nil
}

// Run sweeps whenever it is woken, and once more when ctx ends.
func (s Sweeper) Run(ctx context.Context) {
	defer s.tracker.close()
	for last := false; !last; {
		select {
		case <-s.wake:
		case <-ctx.Done():
			last = true
		}
		began := time.Now()
		err := s.sweep()
		// Resting keeps the sweeper to a small share of one core, however many flows there are.
		rest := min(8*time.Since(began), 2*time.Second)
		if err != nil {
			s.log.Warn("cannot clear tracked flows; trying again", "error", err)
			rest = 5 * time.Second
		}
		wait.For(ctx, rest)
	}
}

func (s Sweeper) sweep() error {
	due, ok := s.table.TakeDue()
	if !ok {
		return nil // the next rebuild wakes the sweeper
	}
	due.merge()
	for slice := range slices.Chunk(s.cuts.endRestore(), CutsPerSlice) {
		s.addCuts(slice)
	}
	err := s.liftCuts(due.opened)
	if len(due.touched) > 0 {
		err = errors.Join(err, s.clear(&due))
	}
	if err != nil {
		s.table.Retry(due)
	}
	return err
}

// staleFlow is a tracked flow that is to go.
type staleFlow struct {
	entry trackerEntry
	flow  Flow
	fate  fate
}

func (s Sweeper) clear(due *Sweep) error {
	host := s.table.Host()
	var stale []staleFlow
	calling := map[uint16]bool{}
	err := s.tracker.each(func(entry trackerEntry) {
		if due.newRanges && entry.protocol == api.UDP && host.Has(entry.reply.to.Addr()) {
			calling[entry.reply.to.Port()] = true
		}
		if !due.concerns(entry.trackedFlow) {
			return
		}
		if f, fate := s.fateOf(entry.trackedFlow, due, host); fate != fateKeep {
			stale = append(stale, staleFlow{entry, f, fate})
		}
	})
	if err != nil {
		return err
	}
	for slice := range slices.Chunk(stale, CutsPerSlice) {
		if err := s.delete(slice); err != nil {
			return err
		}
	}
	if due.newRanges {
		s.table.Calling(slices.Collect(maps.Keys(calling)))
	}
	return nil
}

func (s Sweeper) fateOf(t trackedFlow, due *Sweep, host Host) (f Flow, fate fate) {
	s.table.Read(func(r *firewall.Rules) { f, fate = judge{r, due, host}.fateOf(t) })
	// While the table was gone, a workload may have begun a cut flow again.
	if fate == fateKeep && t.called && f == t.outbound() && s.cuts.has(f) && !s.allows(f, host) && !host.Opened.Contains(api.HostPort(f.Dialled.Port())) {
		return f, fateCut
	}
	return f, fate
}

func (s Sweeper) allows(f Flow, host Host) (allowed bool) {
	s.table.Read(func(r *firewall.Rules) { allowed = judge{rules: r, host: host}.allows(f) })
	return allowed
}

// delete cuts before it deletes, which leaves a workload no moment to begin a flow again.
func (s Sweeper) delete(stale []staleFlow) error {
	var cuts []Flow
	for _, each := range stale {
		if each.fate == fateCut {
			cuts = append(cuts, each.flow)
		}
	}
	recorded := s.addCuts(cuts)
	for _, each := range stale {
		// Without its cut, an untranslated flow is safer tracked: each packet is judged.
		if !recorded && each.fate == fateCut && each.flow.Reached == each.flow.Dialled {
			continue
		}
		if err := s.tracker.delete(each.entry); err != nil {
			return err
		}
	}
	return nil
}

// addCuts reports whether the kernel has taken them.
func (s Sweeper) addCuts(flows []Flow) bool {
	if len(flows) == 0 {
		return true
	}
	// First in the list, so that a rebuild at any moment keeps them.
	s.cuts.Refresh(flows, time.Now())
	err := s.table.Cut(flows)
	if err != nil {
		s.cuts.remove(flows)
		s.log.Warn("cannot keep workloads from reviving cut flows", "flows", len(flows), "error", err)
	}
	return err == nil
}

// liftCuts forgets the cut flows at the ports that the rules allow again.
func (s Sweeper) liftCuts(ports portSet) error {
	if len(ports) == 0 {
		return nil
	}
	cuts := s.cuts.list(2*MaxCuts, func(f Flow, _ cut) bool { return ports.has(f.Protocol, f.Dialled.Port()) })
	host := s.table.Host()
	lifted := slices.DeleteFunc(cuts, func(f Flow) bool { return !s.allows(f, host) })
	for slice := range slices.Chunk(lifted, CutsPerSlice) {
		// First from the list, so that no rebuild brings them back.
		s.cuts.remove(slice)
		if err := s.table.Uncut(slice); err != nil {
			s.cuts.Refresh(slice, time.Now())
			return err
		}
	}
	return nil
}
