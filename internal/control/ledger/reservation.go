package ledger

import (
	"bytes"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports/alloc"
)

// reservation is made in two steps, like a shrink: storing it ends all grants
// of its number, and it is confirmed if a state that has it shows no holder.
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
	err := applyJSON(s.reservations, r)
	s.reserved = alloc.Set{}
	for _, res := range s.reservations {
		if res.HostPort < 1 || res.HostPort > api.MaxPort {
			return api.Errorf(api.CodeInvalid, "host port %d is out of bounds", res.HostPort)
		}
		s.reserved.Add(res.span())
	}
	return err
}

// Reserve decides the next step of a valid request for a reservation.
func (s *State) Reserve(caller api.Token, req api.Reservation, now time.Time) (Step, api.Reservation) {
	key := Key{KindReservation, req.Name}
	txn := s.configTxn(s.config.value.Shrink)
	have, exists := s.reservations[req.Name]
	if !exists {
		next, err := s.PickReservation(req, nil)
		if err != nil {
			return Step{Err: err}, api.Reservation{}
		}
		next.Owner, next.Created = caller.Name, now.UTC()
		txn.put(key, encode(reservation{Reservation: next}))
		return Step{Txn: txn, Again: true}, next
	}
	have.Reservation = s.describeReservation(have)
	if err := mayChange(caller, "reservation", have.Name, have.Owner); err != nil {
		return Step{Err: err}, api.Reservation{}
	}
	matches := (req.HostPort == 0 || req.HostPort == have.HostPort) && (req.Range == "" || req.Range == have.Range)
	if !have.Confirmed && (!matches || s.grantedAnywhere(have.HostPort) != nil) {
		txn.delete(key)
		return Step{Txn: txn, Again: true}, api.Reservation{}
	}
	if !matches {
		return Step{Err: api.Errorf(api.CodeClaimConflict, "reservation %q exists with number %d in range %q; free it first: berth reservations remove %s", have.Name, have.HostPort, have.Range, have.Name)}, api.Reservation{}
	}
	next := have
	next.Labels, next.Confirmed = req.Labels, true
	if bytes.Equal(encode(next), encode(have)) {
		return Step{}, have.Reservation
	}
	txn.put(key, encode(next))
	return Step{Txn: txn}, next.Reservation
}

// PickReservation returns what a new reservation would get, if the numbers in
// avoid were taken too. It changes nothing.
func (s *State) PickReservation(req api.Reservation, avoid api.Spans) (api.Reservation, error) {
	r, known := s.ranges[req.Range]
	switch {
	case req.Range != "" && !known:
		return req, api.Errorf(api.CodeRangeUnknown, "%s", s.noSuchRange(req.Range)).At("range")
	case req.HostPort == 0:
		return s.pickEverywhere(req, r, avoid)
	case known && !r.Ports.Contains(req.HostPort):
		return req, api.Errorf(api.CodeInvalid, "host port %d is outside range %q (%s)", req.HostPort, r.Name, r.Ports).At("hostPort")
	}
	for _, other := range s.reservations {
		if other.HostPort == req.HostPort {
			return req, api.Errorf(api.CodePortTaken, "%d is held by reservation %q; choose another number", req.HostPort, other.Name)
		}
	}
	if !known {
		r, _ = s.rangeAt(nil, api.Port{HostPort: req.HostPort, Protocol: api.TCPUDP})
	}
	req.Range = r.Name
	return req, s.grantedAnywhere(req.HostPort)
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
