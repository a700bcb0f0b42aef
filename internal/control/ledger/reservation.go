package ledger

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports/alloc"
)

// reservation is confirmed at once if nothing else is committed meanwhile. Otherwise
// it takes two steps, like a shrink: storing it ends all grants of its number, and
// it is confirmed if a state that has it shows no holder.
type reservation struct {
	api.Reservation
	Confirmed bool `json:"confirmed,omitzero"`
}

func (r reservation) span() api.Span { return api.Span{First: r.HostPort, Last: r.HostPort} }

func (r reservation) port() api.Port { return api.Port{HostPort: r.HostPort, Protocol: api.TCPUDP} }

// describeReservation adds what is derived: the number belongs to whichever range holds it now.
func (s *State) describeReservation(r reservation) api.Reservation {
	if !s.ranges[r.Range].Ports.Contains(r.HostPort) {
		holder, _ := s.rangeAt(nil, r.port())
		r.Range = holder.Name
	}
	return r.Reservation
}

func (s *State) applyReservation(r Record) error {
	before, existed := s.reservations[r.Name]
	if err := applyJSON(s.reservations, r); err != nil {
		return err
	}
	now, exists := s.reservations[r.Name]
	if exists && (now.HostPort < 1 || now.HostPort > api.MaxPort) {
		return api.Errorf(api.CodeInvalid, "host port %d is out of bounds", now.HostPort)
	}
	if existed && before.HostPort != now.HostPort {
		s.reserved = alloc.Set{} // another reservation may have the number too
		for _, res := range s.reservations {
			s.reserved.Add(res.span())
		}
	} else if exists {
		s.reserved.Add(now.span())
	}
	return nil
}

// Reserve is a valid request for reservations, all or none.
type Reserve struct {
	Caller api.Token
	Items  []api.Reservation
	// AtOnce makes new ones in one step, which must then be committed [Step.Alone].
	AtOnce bool
}

// Reserved is the outcome of a [Reserve].
type Reserved struct {
	Items []api.Reservation
	// New is set if the step makes any of them.
	New bool
	// Refused is the index of the item that a refusal is about.
	Refused int
}

// Reserve decides the next step of a request.
func (s *State) Reserve(req Reserve, now time.Time) (Step, Reserved) {
	// Prepare has the writes after which the request is decided again. Finish has those that end it.
	prepare, finish := s.configTxn(s.config.value.Shrink), s.configTxn(s.config.value.Shrink)
	unchanged := len(finish.Writes)
	var out Reserved
	for i, item := range req.Items {
		key := Key{KindReservation, item.Name}
		have, exists := s.reservations[item.Name]
		// The request's other items count as they are decided, or else as they are asked for.
		next, err := s.nextReservation(req.Caller, item, slices.Concat(out.Items, req.Items[i+1:]), now)
		switch data := encode(reservation{Reservation: next, Confirmed: true}); {
		case errors.Is(err, errOvertaken):
			prepare.delete(key)
		case err != nil:
			return Step{Txn: s.withoutUnconfirmed(req), Err: err}, Reserved{Refused: i}
		case !exists && !req.AtOnce:
			prepare.put(key, encode(reservation{Reservation: next}))
		case !bytes.Equal(data, encode(have)):
			finish.put(key, data)
		}
		out.Items, out.New = append(out.Items, next), out.New || !exists
	}
	switch {
	case len(prepare.Writes) > unchanged:
		return Step{Txn: prepare, Again: true}, out
	case len(finish.Writes) > unchanged:
		return Step{Txn: finish, Alone: req.AtOnce && out.New}, out
	}
	return Step{}, out
}

// errOvertaken says that a reservation which is not confirmed must be made anew.
var errOvertaken = errors.New("the reservation cannot be confirmed")

// nextReservation returns a reservation as a request would leave it. Beside are the request's others.
func (s *State) nextReservation(caller api.Token, req api.Reservation, beside []api.Reservation, now time.Time) (api.Reservation, error) {
	have, exists := s.reservations[req.Name]
	if !exists {
		var avoid []api.Span
		for _, other := range beside {
			avoid = append(avoid, reservation{Reservation: other}.span())
		}
		next, err := s.pickBeside(req, api.MergeSpans(avoid...), beside)
		next.Owner, next.Created = caller.Name, now.UTC()
		return next, err
	}
	if err := mayChange(caller, "reservation", have.Name, have.Owner); err != nil {
		return req, err
	}
	next := s.describeReservation(have)
	matches := (req.HostPort == 0 || req.HostPort == next.HostPort) && (req.Range == "" || req.Range == next.Range)
	switch {
	case !have.Confirmed && (!matches || s.grantedAnywhere(have.HostPort) != nil):
		return req, errOvertaken
	case !matches:
		return req, api.Errorf(api.CodeClaimConflict, "reservation %q exists with number %d in range %q; free it first: berth reservations remove %s", next.Name, next.HostPort, next.Range, next.Name)
	}
	next.Labels, next.Only = req.Labels, req.Only
	return next, s.reservedByAnother(next, beside)
}

// withoutUnconfirmed removes what the first step of a request has stored, if anything.
func (s *State) withoutUnconfirmed(req Reserve) (txn Txn) {
	for _, item := range req.Items {
		if have, exists := s.reservations[item.Name]; exists && !have.Confirmed && have.Owner == req.Caller.Name {
			if len(txn.Writes) == 0 {
				txn = s.configTxn(s.config.value.Shrink)
			}
			txn.delete(Key{KindReservation, item.Name})
		}
	}
	return txn
}

// reservedByAnother refuses a number that another reservation has for some of the
// same nodes. Those in beside take the place of the stored ones of their names.
func (s *State) reservedByAnother(r api.Reservation, beside []api.Reservation) error {
	clashes := func(o api.Reservation) bool {
		return o.HostPort == r.HostPort && o.Name != r.Name && r.Only.Meet(o.Only)
	}
	var rivals []string
	for _, o := range beside {
		if clashes(o) {
			rivals = append(rivals, o.Name)
		}
	}
	for _, o := range s.reservations {
		if clashes(o.Reservation) && !slices.ContainsFunc(beside, func(b api.Reservation) bool { return b.Name == o.Name && b.HostPort == o.HostPort }) {
			rivals = append(rivals, o.Name)
		}
	}
	if len(rivals) > 0 {
		return api.Errorf(api.CodePortTaken, "%d is held by reservation %q; choose another number, or constrain the two to different nodes", r.HostPort, slices.Min(rivals))
	}
	return nil
}

// PickReservation returns what a new reservation would get, if the numbers in
// avoid were taken too. It changes nothing.
func (s *State) PickReservation(req api.Reservation, avoid api.Spans) (api.Reservation, error) {
	return s.pickBeside(req, avoid, nil)
}

func (s *State) pickBeside(req api.Reservation, avoid api.Spans, beside []api.Reservation) (api.Reservation, error) {
	r, known := s.ranges[req.Range]
	switch {
	case req.Range != "" && !known:
		return req, api.Errorf(api.CodeRangeUnknown, "%s", s.noSuchRange(req.Range)).At("range")
	case req.HostPort == 0:
		return s.pickEverywhere(req, r, avoid)
	case known && !r.Ports.Contains(req.HostPort):
		return req, api.Errorf(api.CodeInvalid, "host port %d is outside range %q (%s)", req.HostPort, r.Name, r.Ports).At("hostPort")
	}
	req = s.describeReservation(reservation{Reservation: req})
	return req, cmp.Or(s.reservedByAnother(req, beside), s.grantedAnywhere(req.HostPort))
}

// pickEverywhere chooses a number that is free on every node.
func (s *State) pickEverywhere(req api.Reservation, r api.Range, avoid api.Spans) (api.Reservation, error) {
	if r.ManagedBy.Foreign() {
		return req, api.Errorf(api.CodeInvalid, "%s picks the numbers of range %q; reserve from a range of Berth's own", r.ManagedBy, r.Name).At("range")
	}
	var used, cooling alloc.Set
	for _, n := range s.nodes {
		used.AddSet(&n.held.TCP)
		used.AddSet(&n.held.UDP)
		cooling.AddSet(&n.cooling.TCP)
		cooling.AddSet(&n.cooling.UDP)
		for _, spans := range []api.Spans{n.Status.Strangers.TCP, n.Status.Strangers.UDP} {
			for _, span := range spans {
				used.Add(span)
			}
		}
	}
	for _, busy := range []alloc.Union{{&used, &s.reserved, &cooling}, {&used, &s.reserved}} {
		if number, ok := alloc.FirstFit(r.Ports.Without(avoid), 1, busy); ok {
			req.HostPort = number
			return req, nil
		}
	}
	return req, api.Errorf(api.CodeRangeExhausted, "range %q (%s) has no number that is free on every node; widen it, or see: berth reservations", r.Name, r.Ports)
}

// grantedAnywhere refuses a number that Berth has granted on any node. An
// observed claim does not count: it may be the very use that is being reserved.
func (s *State) grantedAnywhere(number api.HostPort) error {
	for _, n := range s.nodes {
		for c := range n.holders(api.TCPUDP, api.Span{First: number, Last: number}) {
			if !c.Observed() {
				return api.Errorf(api.CodePortTaken, "%d is held by claim %q on node %s; choose another number", number, c.Name, n.Name)
			}
		}
	}
	return nil
}

// Unreserve decides a request to free a reservation.
func (s *State) Unreserve(caller api.Token, name string) Step {
	have, exists := s.reservations[name]
	if !exists {
		return Step{}
	}
	if err := mayChange(caller, "reservation", name, have.Owner); err != nil {
		return Step{Err: err}
	}
	txn := s.configTxn(s.config.value.Shrink)
	txn.delete(Key{KindReservation, name})
	return Step{Txn: txn}
}
