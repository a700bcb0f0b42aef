package up

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/ports"
)

// CheckFirewall returns an error if this process could not keep the host's
// rules. It lets berth up refuse before it has stored anything.
func CheckFirewall() error {
	kernel, err := nft.Open(slog.New(slog.DiscardHandler))
	if err != nil {
		return cannotEnforce(err)
	}
	kernel.Close()
	return nil
}

func cannotEnforce(cause error) error {
	return fmt.Errorf("cannot enforce the ranges' sources, so nothing was started: %w\n"+
		"Berth enforces them on Linux, under sudo. To run with every port open to whoever reaches this host, give --firewall=false", cause)
}

// checkTakeover refuses to replace the rules of a run with other data, if that would
// open a port that is in use. A range that this data has was taken out of the file on purpose.
func (h Host) checkTakeover(ctx context.Context, earlier firewall.Listing) error {
	if len(earlier.Ranges) == 0 {
		return nil
	}
	stored, err := h.Runner.Client.Ranges(ctx)
	if err != nil {
		return err
	}
	known := ports.Ranges(slices.Concat(stored, h.Plan.File.Ranges))
	for _, old := range earlier.Ranges {
		dropped := known.Unguarded(old.Range())
		if len(dropped) == 0 {
			continue
		}
		used, err := inUse(earlier)
		if err != nil {
			return err
		}
		if open := dropped.Intersect(used); len(open) > 0 {
			return fmt.Errorf("%s would open %s to anyone, so nothing was started: it is in use, and the rules of a run with other data guard it in range %s. "+
				"Give that run's --data, or add the port to a range of the file; to open it, first run: berth firewall remove", h.Path, open, old.Name)
		}
	}
	return nil
}

// inUse returns the host ports that a table has claims for, and those on which a program listens for other hosts.
func inUse(table firewall.Listing) (api.Spans, error) {
	listeners, err := sockets.Listeners()
	listening := sockets.Ports(slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return l.Address.IsLoopback() }))
	used := slices.Concat(listening.TCP, listening.UDP)
	for _, p := range table.Ports {
		if p.Action != firewall.ActionGuardTarget {
			used = append(used, p.Ports...)
		}
	}
	return api.MergeSpans(used...), err
}

// unfiltered warns of the ports that an earlier run's rules guard, and these ranges do not.
// It goes by the kernel, since a new data directory knows nothing of that run.
func unfiltered(earlier firewall.Listing, ranges ports.Ranges) (warnings []string) {
	for _, old := range earlier.Ranges {
		if open := ranges.Unguarded(old.Range()); len(open) > 0 {
			warnings = append(warnings, fmt.Sprintf("%s is no longer filtered: an earlier run had it in range %s, and the file has it in none. To guard it, add it to a range, and run berth reload", open, old.Name))
		}
	}
	return warnings
}
