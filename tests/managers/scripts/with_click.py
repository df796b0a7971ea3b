import click
from seen import report


@click.group()
@click.option("--name", default="plain")
@click.pass_context
def main(context, name):
    context.obj = name


@main.command()
@click.option("--learning-rate", default=0.1)
@click.option("--amp/--no-amp", default=True)
@click.option("--sizes", type=int, multiple=True, default=[8])
@click.pass_obj
def train(name, **values):
    report(name=name, **values)


main()
