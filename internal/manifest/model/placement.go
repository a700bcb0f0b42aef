package model

import (
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// Rules are a platform's rules, bound to one workload. The platform's adapter
// acts on the same functions.
type Rules interface {
	// Place says which range each port would get, and what would be refused.
	Place(ranges ports.Ranges) Placement
}

// Placement is what would become of a workload's ports.
type Placement struct {
	Ports    []Placed
	Findings []Finding
	// Published says that Docker publishes the ports, so agents can close one that is in no range.
	Published bool
}

// Placed is a port whose Range is the one that would hold it.
type Placed struct {
	Port
	// Pool is the numbers that a dynamic port is picked from. It is nil if they are not known.
	Pool api.Spans
	// In are the ranges that guard it.
	In ports.Ranges
	// Audience says in words who may reach the host port.
	Audience string
	// Reserved marks a dynamic port that gets the same number on every node.
	Reserved bool
}

// Place applies the rules of the workload's platform. Without any, it predicts
// a claim for the ports as they are declared.
func (w Workload) Place(ranges ports.Ranges) Placement {
	if w.Rules != nil {
		return w.Rules.Place(ranges)
	}
	var pl Placement
	for _, p := range w.Ports {
		pl.AddClaimed(p, ranges)
	}
	pl.CheckNames()
	return pl
}

// Notef adds a finding.
func (pl *Placement) Notef(code Code, at yamldoc.Source, format string, args ...any) {
	pl.Findings = append(pl.Findings, code.At(at, format, args...))
}

// Add adds a port that lies in a range. The range is zero for a port that has
// no host port, or that no range guards.
func (pl *Placement) Add(p Port, r api.Range) *Placed {
	placed := Placed{Port: p, Pool: r.Ports}
	if placed.Range = r.Name; r.Name != "" {
		placed.In = ports.Ranges{r}
	}
	if r.IsOther() {
		placed.Pool = nil
	}
	switch {
	case p.Policy == api.PolicyNone:
	case p.HostAddress.IsLoopback():
		placed.Audience = "this host only"
	case r.Name == "":
		placed.Audience = "anyone (unguarded)"
	default:
		placed.Audience = audience(p.Port, r)
	}
	pl.Ports = append(pl.Ports, placed)
	return &pl.Ports[len(pl.Ports)-1]
}

// Refuse adds a port that cannot have what it asks for. The error becomes the
// finding's message as it is, and gives it its code.
func (pl *Placement) Refuse(p Port, err error) {
	pl.Ports = append(pl.Ports, Placed{Port: p})
	pl.Notef(CodeOf(err), p.Source, "%v", err)
}

// AddObserved adds a port that another system opens, and Berth at most records.
// A fixed number belongs to the range that holds it.
func (pl *Placement) AddObserved(p Port, ranges ports.Ranges) *Placed {
	return pl.AddOrElse(p, ranges, api.Range{})
}

// AddOrElse is AddObserved with a range, which may be zero, for whatever the others leave out.
func (pl *Placement) AddOrElse(p Port, ranges ports.Ranges, rest api.Range) *Placed {
	r, err := ports.RangeFor(ranges, p.Port)
	// Another system's port may have both protocols, of which the range guards one.
	if err != nil && (ports.ReasonOf(err) != ports.WrongProtocol || p.Protocol != api.TCPUDP) && (ports.ReasonOf(err) != ports.CrossesEdge || rest.Name == "") {
		pl.Refuse(p, explain(p, err, ranges))
		return &pl.Ports[len(pl.Ports)-1]
	}
	if r.Name == "" && p.Policy != api.PolicyNone {
		r = rest
	}
	placed := pl.Add(p, r)
	if p.Policy != api.PolicyFixed || p.HostAddress.IsLoopback() {
		return placed
	}
	in, open := ranges.Around(p.Port), len(ranges.Open(p.Port)) > 0
	if open && rest.Name != "" {
		in, open = append(in, rest), false
	}
	switch placed.In = in; {
	case len(in) == 0:
		pl.Notef(Unguarded, p.Source, "port %q: host port %s is in no range, so Berth leaves it open to anyone; add a range that holds it, or move it into one", p.Name, p.Span())
	case open:
		pl.Notef(PartlyGuarded, p.Source, "port %q: range %q guards host port %s only %s, and Berth leaves the rest open to anyone; publish it only so, or add a range for the rest", p.Name, r.Name, p.Span(), placeOf(r))
		fallthrough
	case len(in) > 1:
		placed.Audience = audienceIn(p.Port, in, open)
	}
	return placed
}

// AddClaimed adds a port that Berth's server is asked to grant.
func (pl *Placement) AddClaimed(p Port, ranges ports.Ranges) {
	normal, err := p.Normalize()
	if err != nil {
		pl.Refuse(p, err)
		return
	}
	p.Port = normal
	// Any error of RangeFor is reported below.
	r, rangeErr := ports.RangeFor(ranges, normal)
	err = ports.CheckGrantable(r)
	if err == nil && rangeErr == nil {
		err = ports.CheckBlockEdge(r, normal)
	}
	if err != nil {
		pl.Refuse(p, explain(p, err, ranges))
		return
	}
	// A number that names no range, and lies in several, stays at every address.
	if rangeErr == nil && r.Name != "" && (p.Range != "" || len(ranges.Around(normal)) == 1) {
		pl.AddGranted(p, r)
	} else if rangeErr != nil {
		pl.Refuse(p, explain(p, rangeErr, ranges))
	} else {
		pl.AddObserved(p, ranges)
	}
}

// AddGranted adds a port that Berth grants in a range. One with a network gives it an address there.
func (pl *Placement) AddGranted(p Port, r api.Range) {
	if r.Network.IsValid() && !p.HostAddress.IsValid() {
		p.HostAddress, _ = ports.AddressIn(r, api.Node{}) // any other depends on the node
		p.HostNetwork = r.Name
	}
	if placed := pl.Add(p, r); r.Network.IsValid() {
		placed.Audience += " at " + r.Network.String()
	}
}

// explain names the port in an error of package ports, and adds the advice for an unknown range.
func explain(p Port, err error, ranges ports.Ranges) error {
	advice := ""
	if ports.ReasonOf(err) == ports.UnknownRange {
		advice = "; add it to berth.yaml"
		if len(ranges) > 0 {
			advice += fmt.Sprintf(", or name another, such as %q", yamldoc.Nearest(p.Range, ranges.Names()))
		}
	}
	return fmt.Errorf("port %q: %w%s", p.Name, err, advice)
}

// CheckNames refuses the names that a claim could not tell apart.
func (pl *Placement) CheckNames() {
	if FirstError(pl.Findings) != nil {
		return
	}
	named := make([]api.Port, len(pl.Ports))
	for i, p := range pl.Ports {
		named[i] = api.Port{Name: p.Name, Aliases: p.Aliases}
	}
	if _, err := api.NormalizePorts(named); err != nil {
		i, _ := yamldoc.FieldIndex(err) // without an index, the first port stands for all
		pl.Notef(InvalidPort, pl.Ports[i].Source, "%v", err)
	}
}

// FirstError returns the message of the first finding that is an error, or nil.
func FirstError(findings []Finding) error {
	if i := slices.IndexFunc(findings, func(f Finding) bool { return f.Severity == Error }); i >= 0 {
		return errors.New(findings[i].Message)
	}
	return nil
}
