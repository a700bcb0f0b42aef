package cli

import (
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
	marathon "github.com/berth/berth/internal/platform/marathon/adapter"
	"github.com/berth/berth/internal/yamldoc"
)

// marathonFlags are the flags of "berth marathon".
type marathonFlags struct {
	marathon.Config
	logging           logging
	urls              []string
	user              string
	tokenFile, caFile string
}

func marathonCommand() *cobra.Command {
	f := &marathonFlags{}
	cmd := &cobra.Command{
		Use:   "marathon --url URL[,URL...]",
		Short: "Publish the tasks of a Marathon cluster",
		Long: `Marathon follows a Marathon cluster and keeps an observed claim for each task, so
that Traefik, xDS, DNS and Prometheus get the task's own address and port. App
/team/web becomes service team_web. While Marathon is down, the backends stay.`,
		Example: `  berth marathon --url http://10.0.0.1:8080,http://10.0.0.2:8080
  berth marathon --url https://dcos.example.com/marathon --marathon-token-file dcos.token --expose-all --domain apps.example.com`,
		Args: cobra.NoArgs,
	}
	cmd.RunE, f.logging = addConnection(cmd).withClient(f.run), addLogging(cmd)
	flags := cmd.Flags()
	flags.StringArrayVar(&f.urls, "url", nil, "`URL`s of Marathon's masters, separated by commas")
	flags.StringVar(&f.Domain, "domain", "", "give app /team/web the host team-web.`DOMAIN`, unless its labels have a rule")
	flags.BoolVar(&f.ExposeAll, "expose-all", false, "route every app through Traefik that does not say traefik.enable=false")
	flags.StringVar(&f.Cluster, "cluster", marathon.DefaultCluster, "`NAME` that tells this Marathon from others in the same Berth")
	durationVar(flags, &f.Poll, "poll", marathon.DefaultPoll, "time between looks while there is no event stream")
	flags.StringVar(&f.user, "marathon-user", "", "`USER` for Basic authentication; the password is $MARATHON_PASSWORD")
	flags.StringVar(&f.tokenFile, "marathon-token-file", "", "`FILE` with a DC/OS token, read anew for each request (default $MARATHON_TOKEN)")
	flags.StringVar(&f.caFile, "marathon-ca-file", "", "`FILE` with the CA that signed Marathon's certificate")
	_ = cmd.MarkFlagRequired("url") // fails only for a flag that does not exist
	return cmd
}

func (f *marathonFlags) run(cmd *cobra.Command, berth *client.Client, _ []string) error {
	if f.Poll < 10*time.Millisecond {
		return usagef("--poll must be at least 10ms")
	}
	if err := api.CheckShortName("cluster", f.Cluster); err != nil {
		return usageError{err}
	}
	if err := api.CheckName("domain", f.Domain); err != nil && f.Domain != "" {
		return usageError{err}
	}
	access, err := f.access()
	if err != nil {
		return err
	}
	if f.Masters, err = marathon.NewMasters(access); err != nil {
		return usageError{err}
	}
	f.Berth, f.Log = berth, f.logging.logger(cmd)
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	return marathon.New(f.Config).Run(ctx)
}

func (f *marathonFlags) access() (access marathon.Access, err error) {
	access = marathon.Access{URLs: splitList(strings.Join(f.urls, ",")), User: f.user, Password: os.Getenv("MARATHON_PASSWORD")}
	if token := os.Getenv("MARATHON_TOKEN"); f.tokenFile != "" {
		access.Token = func() (string, error) {
			data, err := yamldoc.ReadFile(f.tokenFile)
			if err != nil {
				return "", err
			}
			text, err := yamldoc.Exact(f.tokenFile, data)
			return strings.TrimSpace(string(text)), err
		}
		if _, err := access.Token(); err != nil {
			return access, err
		}
	} else if token != "" {
		access.Token = func() (string, error) { return token, nil }
	}
	if f.caFile != "" {
		cfg, err := pki.ClientConfig(f.caFile, "", "", nil)
		access.TLS = cfg
		return access, err
	}
	return access, nil
}
