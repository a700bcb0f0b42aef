package api

import "time"

// MaxReservations is how many reservations one request may make. They must fit one commit.
const MaxReservations = 100

// Reservation keeps one number of a range from Berth's claims on every node,
// for a system that must know the number before it picks a node.
type Reservation struct {
	Name  string `json:"name,omitempty"`
	Range string `json:"range,omitempty"`
	// HostPort is the number, in both protocols. Zero in a request lets Berth choose.
	HostPort HostPort `json:"hostPort,omitzero"`
	Labels   Labels   `json:"labels,omitempty"`
	// Only says where its workload may run. Reservations that cannot meet on a node may have one number.
	Only Constraints `json:"only,omitempty"`
	// Owner and Created are set by the server.
	Owner   string    `json:"owner,omitempty"`
	Created time.Time `json:"created,omitzero"`
}

// Reservations are made together, all or none.
type Reservations struct {
	Items []Reservation `json:"items"`
}

// Validate checks everything that needs no knowledge of the cluster.
func (r Reservation) Validate() error {
	if err := CheckName("reservation", r.Name); err != nil {
		return within(err, "name", "")
	}
	if r.HostPort < 0 || r.HostPort > MaxPort {
		return invalid("hostPort", "hostPort %d is out of bounds: ports go from 1 to %d", r.HostPort, MaxPort)
	}
	if r.HostPort == 0 && r.Range == "" {
		return invalid("range", "a reservation needs a range or a hostPort")
	}
	return r.Labels.validate("labels")
}
