package cli

import (
	"time"

	"github.com/spf13/pflag"

	"github.com/berth/berth/api"
)

// durationFlag is pflag's duration, with days.
type durationFlag time.Duration

func durationVar(flags *pflag.FlagSet, into *time.Duration, name string, byDefault time.Duration, usage string) {
	*into = byDefault
	flags.Var((*durationFlag)(into), name, usage)
}

func (d *durationFlag) Type() string { return "duration" }

func (d *durationFlag) String() string {
	if *d == 0 {
		return "0" // which the help takes for no default
	}
	return time.Duration(*d).String()
}

func (d *durationFlag) Set(text string) error { return (*api.Duration)(d).UnmarshalText([]byte(text)) }
