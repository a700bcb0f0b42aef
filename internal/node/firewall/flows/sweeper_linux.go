package flows

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/wait"
)

// sweeper deletes the tracking of flows that the rules no longer allow, or now
// send elsewhere. NAT is decided once for a flow, so without that a UDP caller
// would go on reaching a port's former owner. Reading the flows takes
// milliseconds at best, so it happens beside the changes, for many at a time.
type sweeper struct {
	table   Table
	cuts    *CutList
	wake    chan struct{}
	log     *slog.Logger
	tracker *tracker
	routes  *netlink.Handle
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
}

// NewSweeper opens connection tracking in the caller's network namespace.
func NewSweeper(table Table, cuts *CutList, wake chan struct{}, log *slog.Logger) (s sweeper, err error) {
	s = sweeper{table: table, cuts: cuts, wake: wake, log: log}
	if s.tracker, err = dialTracker(); err != nil {
		return s, fmt.Errorf("opening connection tracking: %w", err)
	}
	if s.routes, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		s.tracker.close()
		return s, fmt.Errorf("reading the host's addresses: %w", err)
	}
	return s, nil
}

// Run sweeps whenever it is woken, and once more when ctx ends.
func (s sweeper) Run(ctx context.Context) {
	defer s.tracker.close()
	defer s.routes.Close()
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

func (s sweeper) sweep() error {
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

func (s sweeper) clear(due *Sweep) error {
	local, err := s.localAddresses()
	if err != nil {
		return err
	}
	var stale []staleFlow
	err = s.tracker.each(func(entry trackerEntry) {
		if !due.concerns(entry.trackedFlow) {
			return
		}
		if f, fate := s.fateOf(entry.trackedFlow, due, local); fate != fateKeep {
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
	return nil
}

func (s sweeper) fateOf(t trackedFlow, due *Sweep, local map[netip.Addr]bool) (f Flow, fate fate) {
	s.table.Read(func(r *firewall.Rules) { f, fate = judge{r, due, local}.fateOf(t) })
	// While the table was gone, a workload may have begun a cut flow again.
	if fate == fateKeep && t.called && f == t.outbound() && s.cuts.has(f) && !s.allows(f) {
		return f, fateCut
	}
	return f, fate
}

func (s sweeper) allows(f Flow) (allowed bool) {
	s.table.Read(func(r *firewall.Rules) { allowed = allows(r, f) })
	return allowed
}

// delete cuts before it deletes, which leaves a workload no moment to begin a flow again.
func (s sweeper) delete(stale []staleFlow) error {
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

func (s sweeper) localAddresses() (map[netip.Addr]bool, error) {
	list, err := s.routes.AddrList(nil, netlink.FAMILY_ALL)
	local := map[netip.Addr]bool{}
	for _, a := range list {
		address, _ := netip.AddrFromSlice(a.IP)
		local[address.Unmap()] = true
	}
	return local, err
}

// addCuts reports whether the kernel has taken them.
func (s sweeper) addCuts(flows []Flow) bool {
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
func (s sweeper) liftCuts(ports portSet) error {
	if len(ports) == 0 {
		return nil
	}
	cuts := s.cuts.list(2*MaxCuts, func(f Flow, _ cut) bool { return ports.has(f.Protocol, f.Dialled.Port()) })
	lifted := slices.DeleteFunc(cuts, func(f Flow) bool { return !s.allows(f) })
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
