package web

import "github.com/berth/berth/api"

// Address says what each range does with one source.
type Address struct {
	// Ranges are in order of name.
	Ranges []RangeVerdict `json:"ranges"`
}

// RangeVerdict is one range's part of an [Address].
type RangeVerdict struct {
	Name     string       `json:"name"`
	Ports    api.Spans    `json:"ports"`
	Protocol api.Protocol `json:"protocol,omitempty"`
	// Allowed is for a claimed port that has no grant and no sources of its own.
	Allowed bool `json:"allowed"`
	// ShutOut is set if a ban or the range's deny decides. Then no grant does.
	ShutOut bool   `json:"shutOut"`
	Why     string `json:"why"`
	// Grants are those that let the source in where the range does not.
	Grants []string `json:"grants"`
}
