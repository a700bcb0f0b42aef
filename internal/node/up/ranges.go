package up

import (
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/ports"
)

// stored is what the server has.
type stored struct {
	ranges       []api.Range
	claims       []api.Claim
	reservations []api.Reservation
}

// look is for a change of ranges, which any node's claims may stand in the way of.
func (h Host) look(ctx context.Context) (s stored, err error) {
	berth := h.admin()
	if s.ranges, err = berth.Ranges(ctx); err != nil {
		return s, err
	}
	if s.claims, err = berth.Claims(ctx, api.ClaimFilter{}); err != nil {
		return s, err
	}
	s.reservations, err = berth.Reservations(ctx)
	return s, err
}

// Kept says how a range differs from the file, because something holds a number
// that the file takes from it.
type Kept struct {
	Message string `json:"message"`
	// Unmet is set if a range of the file is not in force as it is written.
	// Otherwise the kept numbers are only guarded for longer than the file asks.
	Unmet bool `json:"unmet,omitzero"`
}

// replaceRanges returns the change that replaces the stored ranges by a file's.
// The server takes no number from a range while something needs it there. So a range
// in which one of the staying claims has such a number keeps it, and all others that
// the file has no use for. Meanwhile it is opened no wider.
func (s stored) replaceRanges(file config.File, staying []api.Claim) (change api.Apply, differences []Kept) {
	next := slices.Clone(file.Ranges)
	for _, old := range s.ranges {
		written, listed := ports.Ranges(file.Ranges).Named(old.Name)
		lost := ports.Ranges{written}.Unguarded(old)
		held, holder := s.heldAmong(lost, old, file.Ranges, staying)
		if len(held) == 0 {
			continue
		}
		rivals := slices.DeleteFunc(slices.Clone(file.Ranges), old.Apart)
		kept := api.MergeSpans(slices.Concat(held, ports.Ranges(rivals).Outside(lost))...)
		settings, heldBack := old, false
		if listed {
			settings, heldBack = noWider(written, old)
		} else {
			next = append(next, api.Range{Name: old.Name})
		}
		own := slices.IndexFunc(next, func(r api.Range) bool { return r.Name == old.Name })
		settings.Ports = api.MergeSpans(slices.Concat(next[own].Ports, kept)...)
		for i, r := range next {
			if !r.Apart(settings) {
				next[i].Ports = r.Ports.Without(settings.Ports)
			}
		}
		next[own] = settings
		k := Kept{fmt.Sprintf("range %s keeps %s, which the file takes from it, and stays guarded, open to %s", old.Name, kept, settings.Audience()), heldBack}
		if i := slices.IndexFunc(rivals, func(r api.Range) bool { return r.Name != old.Name && len(r.Ports.Intersect(held)) > 0 }); i >= 0 {
			to := rivals[i]
			k = Kept{fmt.Sprintf("%s stays in range %s, open to %s, though the file has it in range %s", to.Ports.Intersect(held), old.Name, settings.Audience(), to.Name), true}
		}
		if heldBack {
			k.Message += fmt.Sprintf(", and so %s is not yet opened as wide as the file says", old.Name)
		}
		k.Message += ": " + holder
		differences = append(differences, k)
	}
	next = slices.DeleteFunc(next, func(r api.Range) bool { return len(r.Ports) == 0 })
	return api.Apply{Sources: file.Sources, Ranges: next, Services: file.Services, Settings: file.Settings, Prune: true, KeepUsedSources: true}, differences
}

// noWider returns a range as it is written, unless that lets in more than the old
// one does. It then returns the old one, with only the sources that both have.
func noWider(written, old api.Range) (r api.Range, heldBack bool) {
	if written.Ports = old.Ports; !ports.Looser(written, old) {
		return written, false
	}
	old.Allow = ports.CommonSources(written, old)
	return old, true
}

func (k Kept) String() string { return k.Message + ". Then run berth reload" }

// heldAmong returns those of the numbers that cannot leave a range for the file's ranges, and says how to free one.
func (s stored) heldAmong(numbers api.Spans, old api.Range, file ports.Ranges, claims []api.Claim) (held api.Spans, holder string) {
	next, _ := file.Named(old.Name)
	heirs := file.On(old.Nodes) // they take over the numbers of reservations and observed claims
	var spans []api.Span
	for _, r := range s.reservations {
		if numbers.Contains(r.HostPort) && r.Range == old.Name && heirs.Drop(old, api.Port{HostPort: r.HostPort, Protocol: api.TCPUDP}) {
			spans = append(spans, api.Span{First: r.HostPort, Last: r.HostPort})
			holder = fmt.Sprintf("reservation %s holds %d; free it with berth reservations remove %[1]s", r.Name, r.HostPort)
		}
	}
	for _, c := range claims {
		for _, p := range c.Ports {
			if !ports.Drops(old, next, p) || c.Observed() && !heirs.Drop(old, p) {
				continue
			}
			spans = append(spans, p.Span())
			holder = fmt.Sprintf("claim %s holds %s; free it with berth release %[1]s", c.Name, p.Span())
			if c.Observed() {
				holder = fmt.Sprintf("claim %s holds %s; have %s stop that workload", c.Name, p.Span(), c.ManagedBy)
			}
		}
	}
	return numbers.Intersect(api.MergeSpans(spans...)), holder
}

// displacedBy reports whether a claim has something that its range is to lose.
func (s stored) displacedBy(ranges ports.Ranges, c api.Claim) bool {
	return slices.ContainsFunc(c.Ports, func(p api.Port) bool {
		old, _ := ports.Ranges(s.ranges).Named(p.Range)
		next, _ := ranges.Named(p.Range)
		return ports.Drops(old, next, p)
	})
}
