// Command berth-kube connects a Kubernetes cluster to Berth: host ports for any
// Pod, a firewall for Agones, and port aliases for Argo Rollouts.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/connect"
	kube "github.com/berth/berth/internal/platform/kube/adapter"
	"github.com/berth/berth/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	err := newCommand().ExecuteContext(ctx)
	if err == nil {
		return
	}
	fmt.Fprintf(os.Stderr, "berth-kube: %v\n", err)
	if _, failed := errors.AsType[failure](err); failed {
		os.Exit(1)
	}
	fmt.Fprintln(os.Stderr, "See 'berth-kube --help'.")
	os.Exit(2)
}

// failure is an error that is not wrong usage.
type failure struct{ error }

type options struct {
	connection               connect.Flags
	kubeconfig, namespace    string
	listen, webhookURL       string
	metricsListen, logFormat string
	logLevel                 slog.Level

	adminTokenFile, agentTokenFile, readerTokenFile string
	configMap, agentRunDir                          string
	requireAgent, keepOwnToken                      bool
}

func newCommand() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "berth-kube",
		Short: "Connect a Kubernetes cluster to Berth",
		Long: `berth-kube gives host ports to the Pods of namespaces that have the label
berth.dev/enabled=true, records the ports of Agones's GameServers, and lets a
Rollout have two names on one port. With an admin token, it also keeps Berth's
ranges as the cluster's PortRange objects define them.

It makes its own certificate and registers its webhooks. Run two replicas with
one adapter token. The Helm chart installs it with everything that it needs.`,
		Example: `  berth-kube --server https://berth.berth.svc:4780 --ca-file ca.crt --token-file kube.token
  berth-kube --kubeconfig ~/.kube/config --webhook-url https://10.0.0.9:9443`,
		Version:       version.String(),
		Args:          cobra.NoArgs,
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context()) },
	}
	cmd.CompletionOptions.DisableDefaultCmd = true
	cmd.AddCommand(uninstallCommand(), idleCommand())
	flags := cmd.Flags()
	flags.StringVar(&o.connection.Server, "server", "", "Berth's server `URL`s, separated by commas (default $BERTH_SERVER, else "+client.DefaultServer+")")
	flags.StringVar(&o.connection.CAFile, "ca-file", "", "`FILE` with the CA that signed the servers' certificate (default $BERTH_CA_FILE)")
	flags.StringVar(&o.connection.TokenFile, "token-file", "", "`FILE` with an adapter token (default $BERTH_TOKEN, else $BERTH_TOKEN_FILE)")
	flags.StringVar(&o.adminTokenFile, "admin-token-file", "", "`FILE` with an admin token, to apply PortRanges and to keep tokens")
	flags.BoolVar(&o.keepOwnToken, "keep-own-token", false, "keep the adapter's own secret in Berth, as the token \"kube\"")
	flags.StringVar(&o.agentTokenFile, "agent-token-file", "", "`FILE` with the secret of the token \"agent\" to keep, which is good for any node")
	flags.StringVar(&o.readerTokenFile, "metrics-token-file", "", "`FILE` with the secret of the reader token \"metrics\" to keep")
	flags.StringVar(&o.configMap, "config-map", "", "`NAME` of a ConfigMap in --namespace whose key berth.yaml has ranges to keep as PortRanges")
	flags.BoolVar(&o.requireAgent, "require-agent", false, "give a node capacity, and let a Pod become Ready, only once the node's agent has confirmed the rules; taint a node that lacks its agent")
	flags.StringVar(&o.agentRunDir, "agent-run-dir", "", "the agents' run `DIR` on the nodes; a Pod with a hostPort in a range, or with ports on the node's network, then starts only once the rules are loaded")
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", kubeconfigUsage)
	flags.StringVar(&o.namespace, "namespace", "", "`NAME` of the adapter's own namespace (default that of its service account, else kube-system)")
	flags.StringVar(&o.listen, "webhook-listen", ":9443", "`ADDRESS` of the webhooks and /readyz")
	flags.StringVar(&o.webhookURL, "webhook-url", "", "https `URL` at which the API server reaches the webhooks (default the Service berth-kube)")
	flags.StringVar(&o.metricsListen, "metrics-listen", "", "`ADDRESS` for Prometheus metrics over HTTP (default none)")
	flags.StringVar(&o.logFormat, "log-format", "text", "`FORMAT` of the log: text or json")
	flags.TextVar(&o.logLevel, "log-level", slog.LevelInfo, "least `LEVEL` to log: debug, info, warn or error")
	return cmd
}

func (o *options) run(ctx context.Context) error {
	cfg := kube.Config{Namespace: o.namespace, MetricsAddress: o.metricsListen, ConfigMap: o.configMap, RequireAgent: o.requireAgent, AgentRunDir: o.agentRunDir}
	var err error
	if cfg.Log, err = o.logger(); err != nil {
		return err
	}
	if o.webhookURL != "" {
		u, err := url.Parse(o.webhookURL)
		if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery+u.Fragment != "" || len(u.Path) > 1 {
			return fmt.Errorf("--webhook-url %s: write https://HOST:PORT, with nothing after it", o.webhookURL)
		}
		cfg.WebhookURL = u
	}
	if o.adminTokenFile == "" && (o.keepOwnToken || o.agentTokenFile+o.readerTokenFile+o.configMap != "") {
		return errors.New("only an admin may set tokens and ranges; give --admin-token-file too")
	}
	berth, err := o.connection.Config()
	if err != nil {
		return failure{err}
	}
	// The scheduler and the controllers try again by themselves, so a call gives up soon.
	berth.RetryFor, berth.Timeout = 2*time.Second, 5*time.Second
	if cfg.Berth, err = client.New(berth); err != nil {
		return err
	}
	if o.adminTokenFile != "" {
		if err := o.administer(&cfg, berth); err != nil {
			return failure{err}
		}
	}
	if err := o.serve(ctx, cfg); err != nil && ctx.Err() == nil {
		return failure{err}
	}
	return nil
}

// administer adds the admin's client to cfg, and the tokens that it is to keep.
func (o *options) administer(cfg *kube.Config, adapter client.Config) error {
	with := func(tokenFile string) (client.Config, error) {
		flags := o.connection
		flags.TokenFile = tokenFile
		return flags.Config()
	}
	type kept struct {
		api.Token
		from client.Config
	}
	var all []kept
	for _, k := range []struct {
		file  string
		token api.Token
	}{
		{o.agentTokenFile, api.Token{Name: "agent", Role: api.RoleNode, Nodes: []string{api.AnyNode}}},
		{o.readerTokenFile, api.Token{Name: "metrics", Role: api.RoleReader}},
	} {
		if k.file == "" {
			continue
		}
		from, err := with(k.file)
		if err != nil {
			return err
		}
		all = append(all, kept{k.token, from})
	}
	if o.keepOwnToken {
		all = append(all, kept{api.Token{Name: "kube", Role: api.RoleAdapter}, adapter})
	}
	cfg.Tokens = func() (tokens []api.Token) {
		for _, k := range all {
			k.Secret = k.from.Settings().Token
			tokens = append(tokens, k.Token)
		}
		return tokens
	}
	for _, token := range cfg.Tokens() {
		if err := token.Validate(); err != nil {
			return fmt.Errorf("the secret of token %q: %w", token.Name, err)
		}
	}
	admin, err := with(o.adminTokenFile)
	if err == nil {
		admin.RetryFor, admin.Timeout = adapter.RetryFor, adapter.Timeout
		cfg.Admin, err = client.New(admin)
	}
	return err
}

const kubeconfigUsage = "kubeconfig `FILE` (default $KUBECONFIG, else ~/.kube/config, else the Pod's service account)"

func (o *options) cluster() (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = o.kubeconfig
	cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("found no Kubernetes cluster; give --kubeconfig, or run in a Pod")
	} else if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return cluster, nil
}

func (o *options) serve(ctx context.Context, cfg kube.Config) (err error) {
	if cfg.Kubernetes, err = o.cluster(); err != nil {
		return err
	}
	if cfg.WebhookURL == nil && os.Getenv("KUBERNETES_SERVICE_HOST") == "" {
		return errors.New("outside the cluster, the API server cannot reach the webhooks through a Service, and would bind no Pod; give --webhook-url")
	}
	if cfg.Webhooks, err = net.Listen("tcp", o.listen); err != nil {
		return fmt.Errorf("%w; stop what listens there, or give another --webhook-listen", err)
	}
	return kube.New(cfg).Run(ctx)
}

// logger also takes over the logs of the Kubernetes libraries.
func (o *options) logger() (*slog.Logger, error) {
	var handler slog.Handler
	switch settings := (&slog.HandlerOptions{Level: o.logLevel}); o.logFormat {
	case "text":
		handler = slog.NewTextHandler(os.Stderr, settings)
	case "json":
		handler = slog.NewJSONHandler(os.Stderr, settings)
	default:
		return nil, fmt.Errorf("--log-format %s is not text or json", o.logFormat)
	}
	runtimelog.SetLogger(logr.FromSlogHandler(handler))
	klog.SetLogger(logr.FromSlogHandler(handler))
	return slog.New(handler), nil
}
